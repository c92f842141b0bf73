//! The files that the command line reads inputs from.

use std::io::{Cursor, Write};

use anyshape::DType::{F8E4M3FNUZ, F8E5M2FNUZ, F32, F64};
use anyshape::Tensor;
use anyshape::cli::read_tensors;
use anyshape_onnx::write::Writer;
use anyshape_onnx::write_tensor;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::cli::{npy, printed, refusal};

fn npz(arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in arrays {
        archive
            .start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default())
            .unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Each tensor has one element.
fn safetensors(tensors: &[(&str, &str, &[u8])]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for &(name, dtype, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.into(), json!({"dtype": dtype, "shape": [1], "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    }
    let header = Value::Object(header).to_string().into_bytes();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

fn number(value: f32) -> Vec<u8> {
    npy("<f4", "False", "1,", &value.to_le_bytes())
}

/// A folder with `files`, and with `m.onnx`, which computes `a - b`.
fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let model = Writer::new(17).input("a", F32, "1").input("b", F32, "1").op("Sub", "a, b", "y");
    for (name, bytes) in files.iter().chain([&("m.onnx", model.output("y").bytes())]) {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

#[track_caller]
fn assert_gives_three(folder: &TempDir, flags: &str) {
    let text = printed(folder.path(), &format!("run m.onnx {flags}"));
    assert!(text.contains("y: f32[1] [3.0]\n"), "{text}");
}

#[test]
fn a_tensor_that_cannot_be_read_matters_only_if_it_is_used() {
    let words = npy("<c8", "False", "1,", &[0; 8]);
    let (a, b) = (5f32.to_le_bytes(), 2f32.to_le_bytes());
    let folder = folder(&[
        ("in.npz", npz(&[("other", words.clone()), ("a", number(5.0)), ("b", number(2.0))])),
        ("bad.npz", npz(&[("a", words), ("b", number(2.0))])),
        (
            "in.safetensors",
            safetensors(&[("a", "F32", &a), ("b", "F32", &b), ("other", "C64", &[0; 8])]),
        ),
    ]);
    for (file, dtype) in [("in.npz", "<c8"), ("in.safetensors", "C64")] {
        assert_gives_three(&folder, &format!("--inputs {file} --specialize-for {file}"));
        assert_gives_three(&folder, &format!("--input a={file} --input b={file}"));
        let said = refusal(folder.path(), &format!("run m.onnx --input other={file}"));
        assert!(said.contains(&format!("in `other`, its element type {dtype} is not")), "{said}");
    }
    assert!(refusal(folder.path(), "run m.onnx --inputs bad.npz").contains("in `a`, its element"));
    assert_gives_three(&folder, "--inputs bad.npz --input a=in.npz");
}

#[test]
fn an_npz_file_may_mix_positional_and_named_arrays() {
    let folder = folder(&[
        ("first.npz", npz(&[("b", number(2.0)), ("arr_0", number(5.0))])),
        ("second.npz", npz(&[("a", number(5.0)), ("arr_0", number(2.0))])),
        ("both.npz", npz(&[("arr_1", number(2.0)), ("arr_0", number(5.0))])),
    ]);
    for file in ["first", "second", "both"] {
        assert_gives_three(&folder, &format!("--inputs {file}.npz"));
    }
}

#[test]
fn safetensors_holds_fnuz_floats_and_is_refused_if_cut_short() {
    let file = safetensors(&[("a", "F8_E4M3FNUZ", &[0x40]), ("b", "F8_E5M2FNUZ", &[0xc0])]);
    let read = |bytes| read_tensors("x.safetensors".as_ref(), bytes);
    let tensors = read(&file).unwrap().into_iter().map(|(_, tensor)| tensor.unwrap());
    let values = [(F8E4M3FNUZ, 1.0), (F8E5M2FNUZ, -1.0)];
    let expected =
        values.map(|(dtype, it)| Tensor::from_fn(dtype, &[1], |_| f64::into(it)).unwrap());
    assert_eq!(Vec::from_iter(tensors), expected.map(Into::into));
    for length in 0..file.len() {
        assert!(read(&file[..length]).unwrap_err().contains("not a whole .safetensors file"));
    }
}

#[test]
fn the_extension_gives_the_format() {
    // An f64 scalar in `raw_data`, whose ninth byte is a brace, as in a safetensors file.
    let file = [0x10, 11, 0x4a, 8, 0, 0, 0, 0, b'{', 0, 0xf0, 0x3f];
    let expected = Tensor::from_bytes(F64, &[], &file[4..]).unwrap();
    assert_eq!(read_tensors("x.pb".as_ref(), &file), Ok(vec![(None, Ok(expected.into()))]));

    let proto = write_tensor("", &Tensor::new(&[1], &[2f32]).unwrap());
    let folder = folder(&[("a.NPY", number(5.0)), ("a.bin", number(5.0)), ("b.bin", proto)]);
    assert_gives_three(&folder, "--input a=a.NPY --input b=b.bin");
    let said = refusal(folder.path(), "run m.onnx --input a=a.bin --input b=b.bin");
    assert!(said.contains("NumPy .npy tensor") && said.contains("ends in .npy"), "{said}");
}
