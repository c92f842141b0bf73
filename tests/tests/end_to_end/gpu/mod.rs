//! Programs for GPUs, without one: the simulator runs them, and `ptxas` assembles their PTX.

mod calls;
mod driver;
mod templates;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyshape_ir::Gpu;
use anyshape_ir::loops::Nest;

static PTXAS: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/ptxas");
    let ran = Command::new(script).output().unwrap();
    assert!(ran.status.success(), "cannot install ptxas: {}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap().trim().into()
});

/// The PTX of `nests`, once `ptxas` has accepted it and kept every value in a register.
fn assembled(nests: &[Nest], gpu: Gpu) -> String {
    let (ptx, folder) = (anyshape_codegen::ptx(gpu, nests).unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("module.ptx"), &ptx).unwrap();
    let mut ptxas = Command::new(&*PTXAS);
    ptxas.current_dir(&folder).args(["--verbose", "--gpu-name", gpu.name(), "module.ptx"]);
    let ran = ptxas.output().unwrap();
    let report = String::from_utf8_lossy(&ran.stderr);
    let clean = report.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    assert!(ran.status.success() && clean.count() == nests.len(), "{report}");
    // Without a rounding mode, ptxas would be free to fuse these.
    assert!(["add.f32", "mul.f32", "approx", "ftz"].iter().all(|loose| !ptx.contains(loose)));
    ptx
}
