//! Opening files, good and bad.

use std::path::Path;

use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::{Graph, Op};
use anyshape_onnx::write::Writer;
use anyshape_onnx::{Declared, Error, OnnxFile, Options, read_tensor, write_tensor};

/// Large enough to be mapped rather than copied.
fn weight() -> Tensor {
    Tensor::from_fn(DType::F32, &[2000], |position| (position as f32).into()).unwrap()
}

fn load(path: &Path) -> Result<Tensor, Error> {
    let graph = OnnxFile::open(path)?.import(&Options::default())?;
    Ok(graph.interpret(&[]).unwrap().remove(0))
}

fn with_data_in(location: &str, offset: usize) -> Vec<u8> {
    Writer::new(17).external("w", &weight(), location, offset).output("w").bytes()
}

#[test]
fn what_a_model_declares() {
    fn shareable<T: Send + Sync>(_: &T) {}
    let writer =
        Writer::new(17).metadata("labels", "cat,dog").input("x", DType::F16, "batch, -1, 3");
    let writer = writer.input("w", DType::I64, "1").ints("w", &[1]).unranked("z", DType::Bool);
    let model = OnnxFile::from_bytes(&writer.output("x").bytes()).unwrap();
    shareable(&model);
    let shape = Some(["batch", "?", "3"].map(String::from).to_vec());
    let x = Declared { name: "x".into(), dtype: Some(DType::F16), shape, ..Default::default() };
    assert_eq!(
        model.inputs(),
        [x, Declared { name: "z".into(), dtype: Some(DType::Bool), ..Default::default() }]
    );
    assert_eq!(model.outputs(), [Declared { name: "x".into(), ..Default::default() }]);
    assert_eq!((&*model.metadata()["labels"], &*model.metadata()["opset"]), ("cat,dog", "17"));
}

#[test]
fn all_that_is_unsupported_is_listed_at_once() {
    let branch = || Writer::default().op("Invented", "x", "inner").output("inner").into();
    let function = Writer::new(6).op("Add", "a, a", "old").output("old");
    let writer = Writer::new(17)
        .function("local.F", "a", &[], function)
        .input("x", DType::Bool, "")
        .node("If", "x", "a", &[("then_branch", branch()), ("else_branch", branch())])
        .op("vendor.Relu", "a", "b")
        .op("local.F", "b", "c")
        .node("Cast", "c", "y", &[("to", 14.into())]);
    let model = OnnxFile::from_bytes(&writer.output("y").bytes()).unwrap();
    let error = model.import(&Options::default()).err().unwrap();
    let Error::Unsupported(all) = &error else { panic!("{error}") };
    assert_eq!(all.iter().map(|it| it.count).sum::<usize>(), model.unsupported().len());
    let expected = "the model uses what is not supported:
  Invented `inner` and 1 more: anyshape does not have it
  vendor.Relu `b`: anyshape does not have it
  Cast `y`: the element type complex64 is not supported
  Add `old`: it needs opset 7 or later, but the model has 6";
    assert_eq!(error.to_string(), expected);

    let future = Writer::new(99).input("x", DType::F32, "").op("Neg", "x", "y").output("y");
    assert!(
        OnnxFile::from_bytes(&future.bytes()).unwrap().unsupported()[0].reason.contains("newer")
    );
}

#[test]
fn inline_weights_are_not_copied() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, Writer::new(17).constant("w", &weight()).output("w").bytes()).unwrap();
    let model = OnnxFile::open(&path).unwrap();
    let graphs = [(); 2].map(|()| model.import(&Options::default()).unwrap());
    let [first, second] = graphs.each_ref().map(|graph| match &graph[graph.outputs()[0].1].op {
        Op::Constant(tensor) => tensor.as_bytes(),
        other => panic!("{other:?}"),
    });
    assert!(std::ptr::eq(first, second));
    drop(model);
    assert_eq!(first, weight().as_bytes());
}

#[test]
fn external_weights_at_an_odd_offset() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::create_dir(folder.path().join("data")).unwrap();
    std::fs::write(folder.path().join("data/w"), [&[7; 3], weight().as_bytes()].concat()).unwrap();
    for location in ["./data/w", "data/../data/w"] {
        std::fs::write(&path, with_data_in(location, 3)).unwrap();
        assert_eq!(load(&path), Ok(weight()));
    }
}

#[test]
fn a_length_of_zero_means_the_whole_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(folder.path().join("data"), weight().as_bytes()).unwrap();
    let mut model = with_data_in("data", 0);
    let key = model.windows(6).position(|bytes| bytes == b"offset").unwrap();
    model[key..key + 6].copy_from_slice(b"length");
    std::fs::write(&path, model).unwrap();
    assert_eq!(load(&path), Ok(weight()));
}

#[cfg(unix)]
#[test]
fn a_download_cache_of_links() {
    let cache = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshot"));
    [&blobs, &snapshot].iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
    std::fs::write(blobs.join("1"), with_data_in("model.data", 0)).unwrap();
    std::fs::write(blobs.join("2"), weight().as_bytes()).unwrap();
    std::os::unix::fs::symlink("../blobs/1", snapshot.join("model.onnx")).unwrap();
    std::os::unix::fs::symlink("../blobs/2", snapshot.join("model.data")).unwrap();
    assert_eq!(load(&snapshot.join("model.onnx")), Ok(weight()));
}

#[test]
fn bad_external_data() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let (path, outside) = (folder.join("model.onnx"), root.path().join("outside"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(&outside, weight().as_bytes()).unwrap();
    std::fs::write(folder.join("data"), weight().as_bytes()).unwrap();
    std::fs::write(folder.join("pointer"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    std::fs::write(folder.join("page"), format!("<!DOCTYPE html>{:9000}", "")).unwrap();
    let cases = [
        ("../outside", 0, "outside the model's folder"),
        (outside.to_str().unwrap(), 0, "outside the model's folder"),
        ("missing", 0, "missing`: it is missing"),
        ("data/../../outside", 0, "outside the model's folder"),
        ("page", 0, "it is a web page"),
        ("pointer", 0, "Git LFS pointer"),
        ("data", 4, "it has 8000 bytes, but needs 8004"),
        ("data", usize::MAX, "it has 8000 bytes"),
    ];
    for (location, offset, message) in cases {
        std::fs::write(&path, with_data_in(location, offset)).unwrap();
        let error = load(&path).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("tensor `w`"), "{error}");
    }
    let in_memory =
        OnnxFile::from_bytes(&with_data_in("data", 0)).unwrap().import(&Options::default());
    assert!(in_memory.err().unwrap().to_string().contains("load the model from a path"));
}

#[test]
fn a_key_of_external_data_is_known_and_given_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(folder.path().join("data"), weight().as_bytes()).unwrap();
    // The entry for an offset of 100 is as long as each of these.
    let (whole, offset) = (with_data_in("data", 100), b"\x06offset\x12\x03100");
    let at = whole.windows(offset.len()).position(|bytes| bytes == offset).unwrap();
    for (entry, why) in [
        (b"\x08location\x12\x01x", "key `location` twice"),
        (b"\x06offest\x12\x03100", "unknown key"),
    ] {
        std::fs::write(&path, [&whole[..at], entry, &whole[at + entry.len()..]].concat()).unwrap();
        assert!(load(&path).unwrap_err().to_string().contains(why));
    }
}

#[test]
fn an_output_may_be_listed_twice_but_one_is_needed() {
    let start = || Writer::new(17).input("x", DType::F32, "n").op("Neg", "x", "y");
    let import =
        |writer: Writer| OnnxFile::from_bytes(&writer.bytes())?.import(&Options::default());
    let text = import(start().output("y").output("y")).unwrap().text().to_string();
    assert_eq!(Graph::parse(&text).unwrap().outputs().len(), 2);
    let clash = Graph::parse(&format!("{text}output y = %0\n"));
    assert!(clash.err().unwrap().to_string().contains("used twice"));
    assert!(import(start()).err().unwrap().to_string().contains("no outputs"));
}

#[test]
fn files_that_are_not_models() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let problem = |path: &Path| OnnxFile::open(path).unwrap_err().to_string();
    assert!(problem(&path).contains("model.onnx`: No such file"));
    assert!(problem(folder.path()).contains("it is a folder"));
    let whole = Writer::new(17).constant("w", &weight()).output("w").bytes();
    let cases: [(&[u8], &str); 9] = [
        (b"", "it is empty"),
        (b"hello, world", "not an ONNX model"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 model/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c", "PyTorch checkpoint"),
        (b"\x02\0\0\0\0\0\0\0{}", ".safetensors file"),
        (&whole[..whole.len() / 2], "cut short"),
        (&write_tensor("w", &weight()), "not an ONNX model"),
    ];
    for (bytes, message) in cases {
        std::fs::write(&path, bytes).unwrap();
        let error = problem(&path);
        assert!(error.contains(message) && error.contains("model.onnx"), "{error}");
        assert!(OnnxFile::from_bytes(bytes).unwrap_err().to_string().contains(message));
    }
}

#[test]
fn a_damaged_model_is_refused_or_gives_a_valid_graph() {
    let body = Writer::default().input("i", DType::I64, "").input("go", DType::Bool, "");
    let body = body.unranked("s", DType::F32).op("Neg", "s", "t").output("go, t, s");
    let whole = Writer::new(18)
        .input("x", DType::F32, "n, 4")
        .ints("p", &[0, 1, 0, 1])
        .ints("r", &[0, -1, 2])
        .scalar("k", 2i64)
        .node("Pad", "x, p", "a", &[("mode", "reflect".into())])
        .op("Reshape", "a, r", "b")
        .node("Transpose", "b", "c", &[("perm", [0, 2, 1].into())])
        .node("Split", "c", "d, e", &[("axis", 1.into())])
        .node("Einsum", "d, e", "f", &[("equation", "bij,bkj->bik".into())])
        .node("Loop", "k, , f", "y, z", &[("body", body.into())])
        .output("y, z")
        .bytes();
    let (mut imported, mut refused) = (0, 0);
    for (position, flip) in (0..whole.len()).flat_map(|at| [1, 2, 0x40, 0x80].map(|bit| (at, bit)))
    {
        let mut bytes = whole.clone();
        bytes[position] ^= flip;
        match OnnxFile::from_bytes(&bytes).and_then(|model| model.import(&Options::default())) {
            Ok(graph) => imported += graph.verify().map(|()| 1).unwrap(),
            Err(_) => refused += 1,
        }
    }
    assert!(imported > 0 && refused > 0);
}

#[test]
fn tensor_files_round_trip() {
    for &dtype in DType::ALL {
        for shape in [&[][..], &[2, 3], &[4, 0]] {
            let tensor =
                Tensor::from_fn(dtype, shape, |at| Scalar::int(dtype, at as i128 - 2)).unwrap();
            assert_eq!(read_tensor(&write_tensor("t", &tensor)), Ok(("t".into(), tensor)));
        }
    }
}

#[test]
fn tensors_in_typed_lists() {
    // Fields 1 and 2 are the shape and the type. Fields 4, 5 and 7 list floats, int32s and int64s.
    let read = |bytes: &[u8]| read_tensor(bytes).map(|(_, tensor)| tensor.to_string());
    assert_eq!(read(&[8, 1, 16, 1, 34, 4, 0, 0, 128, 63]).unwrap(), "f32[1] [1.0]");
    assert_eq!(read(&[8, 2, 16, 9, 42, 2, 0, 1]).unwrap(), "bool[2] [false, true]");
    assert_eq!(read(&[16, 10, 42, 2, 128, 120]).unwrap(), "f16[] [1.0]");
    assert_eq!(read(&[8, 2, 16, 7, 56, 5, 56, 6]).unwrap(), "i64[2] [5, 6]");
    let problem = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
    assert!(problem(&[8, 3, 16, 7, 56, 5]).contains("cannot be made from 8 bytes"));
    assert!(problem(&[16, 8]).contains("string is not supported"));
    assert!(problem(b"\x93NUMPY").contains("not an ONNX TensorProto"));
}
