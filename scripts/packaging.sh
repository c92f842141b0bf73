# What build-wheel and build-provider share. They source it from the repository's root.

# Zig links against the symbols of an older glibc than this machine has. ONNX Runtime needs 2.28 too.
glibc=2.28
host=$(rustc --print host-tuple)
triple=$host
profile=${ANYSHAPE_PROFILE:-release}

[ -x target/packaging/bin/pip ] || python3 -m venv target/packaging
target/packaging/bin/pip install --quiet maturin==1.16.0 ziglang==0.15.2
PATH="$PWD/target/packaging/bin:$PATH"

# Copies the libLLVM of this version of Rust for the target into a folder, with its licence.
bundle_llvm() {
    sysroot=$(rustc --print sysroot)
    if [ "$triple" != "$host" ]; then
        toolchain=$(rustc --version | cut -d' ' -f2)-$triple
        RUSTUP_HOME=$PWD/target/packaging/rustup \
            rustup toolchain install --no-self-update --force-non-host --profile minimal "$toolchain"
        sysroot=target/packaging/rustup/toolchains/$toolchain
    fi
    if ! ls "$sysroot"/lib/libLLVM.so.22.* >/dev/null; then
        echo "This Rust has no libLLVM for $triple, so the package will look for the system's." >&2
        return
    fi
    licences=$sysroot/share/doc/rust/licenses
    cp "$sysroot"/lib/libLLVM.so.22.* "$1/libLLVM-22.so"
    {
        echo "libLLVM-22.so is the LLVM Project's, as built for $(rustc --version)."
        echo "Its licence is Apache-2.0 WITH LLVM-exception. Both texts follow."
        cat "$licences/Apache-2.0.txt" "$licences/LLVM-exception.txt"
    } >"$1/libLLVM-22.LICENSE.txt"
}
