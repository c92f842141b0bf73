//! Records the sysroot of the compiler that builds us, because it holds a libLLVM.

use std::env;
use std::process::Command;

fn main() {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    if env::var_os("HOST") == env::var_os("TARGET")
        && let Ok(output) = Command::new(rustc).args(["--print", "sysroot"]).output()
        && let Ok(sysroot) = String::from_utf8(output.stdout)
        && output.status.success()
    {
        println!("cargo::rustc-env=ANYSHAPE_BUILD_SYSROOT={}", sysroot.trim());
    }
    println!("cargo::rerun-if-changed=build.rs");
}
