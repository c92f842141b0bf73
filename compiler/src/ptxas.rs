//! Runs NVIDIA's assembler `ptxas`, if it is installed. An artifact with cubins needs no compile by
//! the driver.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use anyshape_core::parallel;
use anyshape_runtime::unstable::{TargetCode, TargetExt};
use anyshape_targets::Gpu;

use crate::{Observer, warn};

/// A PTX module, assembled.
pub struct Assembled {
    /// The GPU's machine code.
    pub cubin: Vec<u8>,
    /// The resource usage that `ptxas` reports for each kernel.
    pub report: String,
}

/// The program that `ANYSHAPE_PTXAS` names, unless that is `none`, or else the one on `PATH`.
fn find() -> Option<PathBuf> {
    if let Some(named) = std::env::var_os("ANYSHAPE_PTXAS").filter(|name| !name.is_empty()) {
        return (named != "none").then(|| named.into());
    }
    // A relative entry would let the current folder choose the program.
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|folder| folder.join("ptxas").with_extension(std::env::consts::EXE_EXTENSION))
        .find(|it| it.is_absolute() && it.is_file())
}

/// Assembles each of `modules`. `None` if `ptxas` is not installed.
pub fn assemble(gpu: Gpu, modules: &[Vec<u8>]) -> Option<io::Result<Vec<Assembled>>> {
    let program = find()?;
    Some(parallel::map_batches(
        modules,
        |_| usize::MAX,
        |one| {
            let folder = tempfile::tempdir()?;
            let [source, output] =
                ["module.ptx", "module.cubin"].map(|name| folder.path().join(name));
            std::fs::write(&source, &one[0])?;
            let ran = Command::new(&program)
                .args(["--verbose", "--gpu-name", gpu.name(), "-o"])
                .args([&output, &source])
                .output()?;
            let report = String::from_utf8_lossy(&ran.stderr).into_owned();
            if !ran.status.success() {
                return Err(io::Error::other(report.lines().next().unwrap_or("it gave no reason")));
            }
            Ok(Assembled { cubin: std::fs::read(output)?, report })
        },
    ))
}

/// Adds cubins to the code for a GPU target, if `ptxas` is installed.
pub fn add_cubins(code: &mut TargetCode, observer: &dyn Observer) {
    let Some(gpu) = code.kind().gpu().filter(|_| find().is_some()) else { return };
    observer.starting("assembling the PTX");
    match assemble(gpu, &code.objects).transpose() {
        Ok(all) => code.cubins = all.into_iter().flatten().map(|it| it.cubin).collect(),
        Err(error) => warn(&format!("the artifact holds only PTX, since ptxas failed: {error}")),
    }
}
