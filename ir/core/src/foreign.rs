//! Identifies a file of the wrong kind from its first bytes, for error messages.

/// Removes the byte-order mark that some editors put at the start of UTF-8 text.
pub fn strip_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// If `start` begins what a failed download leaves, such as a Git LFS pointer or a web page, says
/// so.
pub fn stand_in(start: &[u8]) -> Option<&'static str> {
    let text = strip_bom(start).trim_ascii_start();
    let opens =
        |tag: &str| text.get(..tag.len()).is_some_and(|it| it.eq_ignore_ascii_case(tag.as_bytes()));
    if opens("version https://git-lfs") {
        Some("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    } else if ["<!doctype html", "<html", "<head", "<?xml"].into_iter().any(opens) {
        Some("it is a web page, such as a server's error message; download the file again")
    } else {
        None
    }
}

/// Names the format of a file that could not be read, as the end of a sentence.
pub fn identify(bytes: &[u8]) -> Option<&'static str> {
    let has = |name: &[u8]| bytes[..bytes.len().min(512)].windows(name.len()).any(|it| it == name);
    Some(match bytes {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] if has(b".pkl") || has(b"archive_format") => PYTORCH,
        [0x80, 2, 0x8a, 10, 0x6c, 0xfc, ..] => PYTORCH,
        [0x80, 2..=5, ..] => "it is a Python pickle",
        [b'P', b'K', 3, 4, ..] if has(b".npy") => "it is a NumPy .npz archive of tensors",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive",
        [0x1f, 0x8b, ..] => "it is compressed with gzip",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy .npy tensor",
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file, such as a Keras model",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => "it is in ONNX Runtime's own format",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "it is a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it is a .safetensors file, which holds only tensors",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "it is text in UTF-16",
        _ => return stand_in(bytes),
    })
}

const PYTORCH: &str =
    "it is a PyTorch checkpoint; write a model with torch.onnx.export, or a tensor with numpy.save";
