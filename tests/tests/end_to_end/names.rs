//! Names in a model stay text, wherever they are shown.

use std::fs;

use anyshape::DType::F32;
use anyshape_onnx::read_tensor;
use anyshape_onnx::write::Writer;
use serde_json::Value;

use crate::cli::{printed, refusal};

const NAME: &str = "../mark\"\\\n</text>&*/ }\u{1}é";

#[test]
fn no_name_becomes_markup_code_or_a_path() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("work");
    let [input, output, size] = ["x", "y", "n"].map(|last| format!("{NAME}{last}"));
    let writer = Writer::new(21).input(&input, F32, &size).op("Erf", &input, &output);
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("m.onnx"), writer.output(&output).bytes()).unwrap();
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();

    let checked: Value = serde_json::from_str(&printed(&folder, "check m.onnx --json")).unwrap();
    assert_eq!(checked["outputs"][0]["name"], output);
    printed(&folder, "explain m.onnx --at ../mark=3 --profile --svg g.svg --trace t.json");
    assert!(serde_json::from_str::<Value>(&read("t.json")).is_ok());
    let picture = read("g.svg");
    assert_eq!(picture.matches("<text").count(), picture.matches("</text>").count());
    assert!(picture.contains("mark") && !picture.contains("&*") && !picture.contains('\u{1}'));

    for shown in [printed(&folder, "check m.onnx"), refusal(&folder, "run m.onnx --at other=1")] {
        assert!(shown.contains("mark") && !shown.contains('\u{1}'), "{shown}");
    }

    for stage in ["clif", "llvm", "asm", "ptx --target cuda:sm_80"] {
        assert!(
            !printed(&folder, &format!("dump m.onnx --stage {stage}")).contains("mark"),
            "{stage}"
        );
    }
    fs::write(folder.join("m.any"), printed(&folder, "dump m.onnx --stage import --whole"))
        .unwrap();
    printed(&folder, "run m.any --at ../mark=3 --outputs .");
    assert_eq!(read_tensor(&fs::read(folder.join("output_0.pb")).unwrap()).unwrap().0, output);
    assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
}
