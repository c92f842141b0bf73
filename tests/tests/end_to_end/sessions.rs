//! A model is the one that was loaded, and reads and stores no more than it should.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyshape::DType::F32;
use anyshape::{Model, Options, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::call;

use crate::cli::{folder, printed, refusal};

/// Over a megabyte of floats.
const SIZE: usize = 300_000;

fn filled(count: usize, value: f32) -> Tensor {
    Tensor::new(&[count], &vec![value; count]).unwrap()
}

/// Reads the last weight. A call in which `a` and `b` differ in size compiles again.
fn lookup(with_weights: impl FnOnce(Writer) -> Writer) -> Vec<u8> {
    let start = with_weights(Writer::new(17).input("a", F32, "n").input("b", F32, "n"));
    let at = start.node("Cast", "a", "at", &[("to", anyshape::DType::I64.into())]);
    at.op("Gather", "w, at", "y").output("y, b").bytes()
}

fn external() -> Vec<u8> {
    lookup(|start| start.external("w", &filled(SIZE, 0.0), "w.bin", 0))
}

fn weight(model: &Model, other: usize) -> f64 {
    call(model, &[filled(1, -1.0), filled(other, 0.0)]).unwrap()[0].get(0).to_f64()
}

#[test]
fn no_change_to_its_files_reaches_a_model() {
    let folder = folder();
    let path = |name: &str| folder.path().join(name);
    let inline = |value| lookup(|start| start.constant("w", &filled(SIZE, value)));
    for is_cut in [false, true] {
        fs::write(path("inline.onnx"), inline(1.0)).unwrap();
        fs::write(path("external.onnx"), external()).unwrap();
        fs::write(path("w.bin"), filled(SIZE, 1.0).as_bytes()).unwrap();
        Options::new().split_dim("n").compile(path("inline.onnx"), path("m.anyshape")).unwrap();
        let models =
            ["inline.onnx", "external.onnx", "m.anyshape"].map(|it| Model::load(path(it)).unwrap());
        let zeros = vec![0; fs::read(path("m.anyshape")).unwrap().len()];
        let others = [
            ("inline.onnx", inline(2.0)),
            ("w.bin", filled(SIZE, 2.0).as_bytes().into()),
            ("m.anyshape", zeros),
        ];
        for (name, bytes) in others {
            fs::write(path(name), if is_cut { &[] } else { &bytes[..] }).unwrap();
        }
        assert!(models.iter().all(|model| [weight(model, 1), weight(model, 2)] == [1.0; 2]));
    }
}

#[test]
fn weights_are_mapped_only_on_request() {
    let folder = folder();
    let [model, artifact] = ["block.any", "block.anyshape"].map(|name| folder.path().join(name));
    Options::new().compile(model, &artifact).unwrap();
    for share in [false, true] {
        let _loaded = Options::new().share_weights(share).load(&artifact).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.contains(artifact.to_str().unwrap()), share);
    }
}

fn cached(folder: &Path, line: &str) -> String {
    printed(folder, &format!("ANYSHAPE_CACHE_DIR=cache {line}"))
}

#[test]
fn the_cache_sees_an_edit_through_a_memory_map() {
    let folder = folder();
    let (folder, data) = (folder.path(), folder.path().join("w.bin"));
    fs::write(folder.join("m.onnx"), external()).unwrap();
    fs::write(&data, filled(SIZE, 0.0).as_bytes()).unwrap();
    let file = File::options().read(true).write(true).open(data).unwrap();
    // SAFETY: only this test writes to the file.
    let mut map = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    // Only the first write to a page changes the file's times, and they are then left to grow old.
    for (value, seconds) in [(1.0, 3), (2.0, 0)] {
        map.copy_from_slice(filled(SIZE, value).as_bytes());
        std::thread::sleep(std::time::Duration::from_secs(seconds));
        assert!(cached(folder, "run m.onnx --at n=1").contains(&format!("y: f32[1] [{value:.1}]")));
    }
}

#[test]
fn weights_that_are_only_in_memory_are_cached_only_on_request() {
    let folder = folder();
    let folder = folder.path();
    let mut nameless = tempfile::tempfile().unwrap();
    nameless.write_all(&fs::read(folder.join("positions.onnx")).unwrap()).unwrap();
    let path = format!("/proc/{}/fd/{}", std::process::id(), nameless.as_raw_fd());
    for line in [format!("run {path} --at seq=1"), "run negate.onnx --const x=x.npy".into()] {
        for (flag, stored) in [("", "removed 0 "), (" --cache", "removed 1 ")] {
            cached(folder, &format!("{line}{flag}"));
            assert!(cached(folder, "cache clear").starts_with(stored), "{line}{flag}");
        }
    }
}

#[test]
fn external_data_may_not_be_a_link_out_of_the_folder() {
    let folder = folder();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("secret"), filled(SIZE, 7.0).as_bytes()).unwrap();
    fs::write(path("in/m.onnx"), external()).unwrap();
    fs::write(
        path("in/deep.onnx"),
        lookup(|it| it.external("w", &filled(SIZE, 0.0), "up/secret", 0)),
    )
    .unwrap();
    symlink("../secret", path("in/w.bin")).and_then(|()| symlink("..", path("in/up"))).unwrap();
    for model in ["m", "deep"] {
        let said = refusal(folder.path(), &format!("run in/{model}.onnx --at n=1"));
        assert!(said.contains("outside the model's folder"), "{said}");
    }
}

#[test]
fn onnx_only_takes_nothing_else_under_any_name() {
    let folder = folder();
    let (path, only) = (|name: &str| folder.path().join(name), Options::new().onnx_only(true));
    for name in ["upload.bin", "m.anyshape"] {
        Options::new().compile(path("negate.onnx"), path(name)).unwrap();
        Model::load(path(name)).unwrap();
        for refused in [only.load(path(name)), only.load_bytes(&fs::read(path(name)).unwrap())] {
            assert!(refused.unwrap_err().to_string().contains("machine code"));
        }
    }
    assert!(refusal(folder.path(), "check upload.bin --onnx-only").contains("machine code"));
    assert!(only.load(path("block.any")).unwrap_err().to_string().contains("not an ONNX model"));
    fs::copy(path("negate.onnx"), path("m.anyshape")).unwrap();
    assert_eq!(only.load(path("m.anyshape")).unwrap().inputs().len(), 1);
}
