//! Programs for GPUs, without one: the simulator runs their loop nests, `ptxas` assembles their
//! PTX, and the emulator executes it.

mod calls;
mod driver;
pub mod executed;
mod templates;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyshape::Model;
use anyshape_core::Cond;
use anyshape_loops::Nest;
use anyshape_program::{Step, Variant};
use anyshape_runtime::unstable::{Image, Program};
use anyshape_simulator::SimulatedKernels;
use anyshape_targets::Gpu;
use tempfile::TempDir;

static PTXAS: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/ptxas");
    let ran = Command::new(script).output().unwrap();
    assert!(ran.status.success(), "cannot install ptxas: {}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap().trim().into()
});

/// A folder whose `libcuda.so.1` is the emulator. The `libcuda.so` beside that is no driver.
fn with_emulator() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let built = std::env::current_exe().unwrap().with_file_name("libanyshape_emulator.so");
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;
    symlink(built.canonicalize().unwrap(), folder.path().join("libcuda.so.1")).unwrap();
    std::fs::write(folder.path().join("libcuda.so"), "a stub").unwrap();
    folder
}

fn altered(image: &Image, change: impl FnOnce(&mut Image)) -> Program {
    let mut copy = Image {
        targets: image.targets.clone(),
        weights: image.weights.clone(),
        simulated: image.simulated.clone(),
    };
    change(&mut copy);
    // SAFETY: the tests keep to sizes that the kernels suit, or else to the simulator and the emulator.
    unsafe { copy.link(&anyshape_runtime::Options::new()) }.unwrap()
}

/// The PTX of a model. That of a simulated one is assembled for each architecture that has its kernels.
pub fn ptx_of(model: &Model) -> String {
    let image = &model.artifact().unwrap().image;
    match SimulatedKernels::of(image) {
        Some(SimulatedKernels { gpu: Gpu::Sm80, nests }) => {
            assembled(nests, Gpu::Sm90) + &assembled(nests, Gpu::Sm80)
        }
        Some(SimulatedKernels { gpu, nests }) => assembled(nests, *gpu),
        _ => String::from_utf8(image.targets[0].objects.concat()).unwrap(),
    }
}

/// The PTX of `nests`, once `ptxas` has accepted it, kept every value in a register, and found no
/// reason to run a `wgmma` slowly.
fn assembled(nests: &[Nest], gpu: Gpu) -> String {
    let (modules, folder) =
        (anyshape_codegen::ptx(gpu, nests).unwrap(), tempfile::tempdir().unwrap());
    for ptx in &modules {
        std::fs::write(folder.path().join("module.ptx"), ptx).unwrap();
        let mut ptxas = Command::new(&*PTXAS);
        ptxas.current_dir(&folder).args(["--verbose", "--gpu-name", gpu.name(), "module.ptx"]);
        let ran = ptxas.output().unwrap();
        let report = String::from_utf8_lossy(&ran.stderr);
        let clean =
            report.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
        assert!(ran.status.success() && clean.count() == ptx.matches(".entry").count(), "{report}");
        assert!(!report.contains("Performance Loss"), "{report}");
        // Without a rounding mode, ptxas would be free to fuse the first two.
        let exact = ptx.replace("ex2.approx.ftz", "");
        assert!(["add.f32", "mul.f32", "approx", "ftz"].iter().all(|loose| !exact.contains(loose)));
    }
    modules.concat()
}

/// The model with only the variants that skip masked keys, wherever a launch has one.
pub fn always_skipping(model: &Model) -> Program {
    let skips = |variant: &Variant| variant.schedule.contains("skipped");
    altered(&model.artifact().unwrap().image, |image| {
        let launches = image.targets[0].procedure.steps.iter_mut().filter_map(|step| match step {
            Step::Launch(launch) => {
                Some((launch.variants.iter().find(|it| skips(it))?.clone(), launch))
            }
            _ => None,
        });
        let forced = launches.map(|(variant, launch)| {
            launch.variants = vec![Variant { when: Cond::TRUE, ..variant }]
        });
        assert!(forced.count() > 0);
    })
}
