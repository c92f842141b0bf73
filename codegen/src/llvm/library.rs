//! Finds libLLVM and opens it, so that building anyshape needs no LLVM.

use std::ffi::{OsStr, c_uint};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, iter};

use anyshape_core::{exit, os};
use anyshape_targets::{Cpu, CpuSpec};
use inkwell::targets::{InitializationConfig, Target};

use super::symbols;
use crate::{Error, arch};

/// The C API and the intrinsics change from one major version to the next.
const MAJOR: c_uint = 22;

/// The name of a copy beside the program or the library that this code is in.
const BUNDLED: &str = cfg_select! {
    windows => { "LLVM-C.dll" }
    target_os = "macos" => { "libLLVM.dylib" }
    _ => { "libLLVM-22.so" }
};

/// How the name of the library in Rust's sysroot starts.
const IN_SYSROOT: &str = if cfg!(target_os = "macos") { "libLLVM.dylib" } else { "libLLVM.so.22." };

/// How to get the library on this system.
pub(crate) const ADVICE: &str = cfg_select! {
    windows => { "The LLVM project's installer of version 22 has it, as LLVM-C.dll (`winget install LLVM.LLVM --version 22.1.N`)" }
    target_os = "macos" => { "Homebrew has it (`brew install llvm@22`)" }
    _ => { "Rust 1.95 ships it (`rustup toolchain install 1.95`), and so does the package `libllvm22`" }
};

/// Where the system's packages put the library.
fn installed() -> Vec<PathBuf> {
    if cfg!(windows) {
        let usual = env::var_os("ProgramFiles").map(|it| Path::new(&it).join("LLVM").join("bin"));
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path =
            env::split_paths(&path).filter(|it| it.is_absolute() && it.join(BUNDLED).is_file());
        usual.into_iter().chain(on_path).map(|folder| folder.join(BUNDLED)).collect()
    } else if cfg!(target_os = "macos") {
        ["llvm@22", "llvm"]
            .map(|name| format!("/opt/homebrew/opt/{name}/lib/{BUNDLED}").into())
            .into()
    } else {
        ["libLLVM.so.22.1", "libLLVM-22.so", "libLLVM.so"].map(PathBuf::from).into()
    }
}

/// Makes LLVM's functions callable. Nothing of inkwell may be used until this has succeeded.
pub(crate) fn open() -> Result<(), Error> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    exit::delayed(|| OUTCOME.get_or_init(search).clone())
        .ok_or(Error::Exiting)?
        .map_err(Error::NoLlvm)
}

/// Whether the user has turned LLVM off.
pub fn is_off() -> bool {
    env::var_os("ANYSHAPE_LLVM").is_some_and(|name| name == "none")
}

fn search() -> Result<(), String> {
    match env::var_os("ANYSHAPE_LLVM").filter(|name| !name.is_empty()) {
        _ if is_off() => return Err("ANYSHAPE_LLVM is `none`".to_owned()),
        Some(name) => return load(name.as_ref()).map_err(|why| format!("ANYSHAPE_LLVM: {why}")),
        None => {}
    }
    // Asking rustc starts a process, so that comes last and only if it is needed.
    let built_with = option_env!("ANYSHAPE_BUILD_SYSROOT").map(PathBuf::from).and_then(in_sysroot);
    let candidates = (os::own_file().map(|own| own.with_file_name(BUNDLED)).into_iter())
        .chain(built_with)
        .chain(installed())
        .chain(
            iter::once_with(|| sysroot_on(&env::var_os("PATH")?)).flatten().flat_map(in_sysroot),
        );
    let mut report = "no library would do".to_owned();
    for path in candidates {
        match load(&path) {
            Ok(()) => return Ok(()),
            Err(why) => report += &format!("\n    {why}"),
        }
    }
    Err(report)
}

/// Asks the `rustc` in one of the folders of `path`.
///
/// The current folder may be a stranger's. It must not supply the program, nor a
/// `rust-toolchain.toml`, by which rustup would choose one.
fn sysroot_on(path: &OsStr) -> Option<PathBuf> {
    let folders = env::split_paths(path).filter(|folder| folder.is_absolute());
    let mut rustc = Command::new(
        folders
            .map(|it| it.join("rustc").with_extension(env::consts::EXE_EXTENSION))
            .find(|it| it.is_file())?,
    );
    rustc.current_dir("/").env("RUSTUP_AUTO_INSTALL", "0");
    let output = rustc.args(["--print", "sysroot"]).output().ok()?;
    let sysroot = String::from_utf8(output.stdout).ok()?;
    Some(PathBuf::from(sysroot.trim())).filter(|path| path.is_absolute())
}

fn in_sysroot(sysroot: PathBuf) -> Option<PathBuf> {
    let entries = fs::read_dir(sysroot.join("lib")).ok()?.flatten();
    let libraries =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(IN_SYSROOT));
    libraries.map(|entry| entry.path()).max()
}

fn load(path: &Path) -> Result<(), String> {
    // SAFETY: opening a library runs its initialisers. This one is a libLLVM from a trusted folder,
    // or the one that `ANYSHAPE_LLVM` names.
    let library = unsafe { os::open_library(path) }.map_err(|error| match cfg!(windows) {
        // There the loader's message does not name the file.
        true => {
            format!("{}: {}", path.display(), std::error::Error::source(&error).unwrap_or(&error))
        }
        false => error.to_string(),
    })?;
    // LLVM registers handlers that run at exit, so it is never closed, even if its version is
    // wrong.
    let library = Box::leak(Box::new(library));
    let unfit = |why: String| format!("{}: {why}", path.display());

    let (mut major, mut minor, mut patch) = (0, 0, 0);
    type GetVersion = unsafe extern "C" fn(&mut c_uint, &mut c_uint, &mut c_uint);
    // SAFETY: `get` needs the function's true type, which has been this since LLVM 16 introduced
    // it.
    unsafe {
        let get_version = library.get::<GetVersion>(b"LLVMGetVersion\0");
        let get_version = get_version.map_err(|_| unfit(format!("this is not LLVM {MAJOR}")))?;
        get_version(&mut major, &mut minor, &mut patch);
    }
    if major != MAJOR {
        return Err(unfit(format!("this is LLVM {major}.{minor}, not {MAJOR}")));
    }
    symbols::bind(library).map_err(|name| unfit(format!("it lacks `{name}`")))?;
    Cpu::ALL.iter().for_each(|&cpu| arch::of(CpuSpec::of(cpu)).initialize_llvm());
    Target::initialize_nvptx(&InitializationConfig::default());
    Ok(())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_current_folder_has_no_say_in_which_rustc_runs() {
        let folder = tempfile::tempdir().unwrap();
        let script = folder.path().join("script");
        // A child that another test forks meanwhile would hold a file that we wrote open, and busy.
        let write = format!("printf '#!/bin/sh\\npwd -P' >'{0}'; chmod +x '{0}'", script.display());
        assert!(Command::new("sh").args(["-c", &write]).status().unwrap().success());
        symlink(script, folder.path().join("rustc")).unwrap();
        assert_eq!(sysroot_on(folder.path().as_os_str()), Some("/".into()));

        let up: PathBuf = env::current_dir().unwrap().iter().map(|_| "..").collect();
        let relative = up.join(folder.path().strip_prefix("/").unwrap());
        assert!(relative.join("rustc").is_file() && sysroot_on(relative.as_os_str()).is_none());
    }
}
