# What the scripts for other platforms share. They source it from the repository's root, and then set `triple`.

export ORT_DISABLE_TELEMETRY=1 ANYSHAPE_CACHE_DIR=none
packages="-p anyshape-core -p anyshape-codegen -p anyshape-runtime -p anyshape-c -p anyshape-tests"
# End-to-end tests that every platform runs. They need no LLVM, and are short enough to emulate.
portable_tests="--skip gpu:: float_mode:: halves:: narrow:: platforms:: templates::"

# Installs Rust's standard library for the target, and those of these Debian packages that are missing.
set_up() {
    rustup target add "$triple"
    built=$(realpath -m "${CARGO_TARGET_DIR:-target}/$triple/cross")
    dpkg --status "$@" >/dev/null 2>&1 && return
    [ "$(id -u)" -eq 0 ] && sudo= || sudo=sudo
    $sudo apt-get update
    $sudo apt-get install --yes --no-install-recommends "$@"
}

build_for_target() {
    cargo build --profile cross --target "$triple" $packages --lib --tests
}

# Runs the `verify` command in the later arguments on the first, a folder of inputs and outputs.
on_data_set() {
    folder=$1
    shift
    [ ! -f "$folder/../tolerance" ] || set -- "$@" --tolerance "$(cat "$folder/../tolerance")"
    "$@" --inputs "$folder"
}

test_for_target() {
    cargo test --profile cross --target "$triple" $packages "$@"
}
