//! The disk cache of compiled programs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyshape::DType::F32;
use anyshape::Tensor;
use anyshape_onnx::write::Writer;

use crate::cli::{anyshape, folder, printed};

const BLOCK: &str = "run block.any --at batch=1,seq=3";

fn cached(folder: &Path, line: &str) -> String {
    printed(folder, &format!("ANYSHAPE_CACHE_DIR=cache {line}"))
}

/// Whether it compiled, and the values that it printed.
fn run(folder: &Path, line: &str) -> (bool, String) {
    let text = cached(folder, line);
    (text.starts_with("compiled"), text.lines().skip(2).collect())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(folder.join("cache/programs")).unwrap().map(|it| it.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|ending| ending == "anyshape")).collect()
}

#[test]
fn a_program_is_compiled_once_for_each_set_of_options() {
    let folder = folder();
    let folder = folder.path();
    let (compiled, values) = run(folder, &format!("{BLOCK} --no-cache"));
    assert!(compiled && !folder.join("cache").exists());
    assert_eq!(
        [run(folder, BLOCK), run(folder, BLOCK)],
        [true, false].map(|it| (it, values.clone()))
    );
    assert!(!run(folder, &format!("{BLOCK} --threads 1")).0);
    for flags in ["--no-cache", "--backend cranelift", "--dim seq=1..9", "--specialize seq=3"] {
        assert!(run(folder, &format!("{BLOCK} {flags}")).0, "{flags}");
    }
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&folder.join("cache/programs")), mode(&entries(folder)[0])], [0o700, 0o600]);

    assert_eq!(cached(folder, "cache list").matches("block-").count(), 4);
    fs::write(folder.join("cache/programs/notes.txt"), "mine").unwrap();
    assert!(cached(folder, "cache clear").starts_with("removed 4 programs"));
    assert!(entries(folder).is_empty() && folder.join("cache/programs/notes.txt").exists());
}

#[test]
fn a_change_to_the_model_or_its_data_is_seen() {
    let folder = folder();
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let weights = |value: f32| Tensor::new(&[3], &[value; 3]).unwrap();
    let model = |operator| {
        let model =
            Writer::new(17).input("x", F32, "n, 3").external("w", &weights(0.0), "w.bin", 0);
        model.op(operator, "x, w", "y").output("y").bytes()
    };
    for (operator, weight, first) in
        [("Add", 1.0, "[2.0,"), ("Add", 5.0, "[6.0,"), ("Mul", 5.0, "[5.0,")]
    {
        write("m.onnx", &model(operator));
        write("w.bin", weights(weight).as_bytes());
        for compiles in [true, false] {
            let (compiled, values) = run(folder.path(), "run m.onnx --inputs in");
            assert!(compiled == compiles && values.contains(first), "{values}");
        }
    }
}

#[test]
fn a_damaged_entry_is_rebuilt_and_one_that_others_can_write_is_not_run() {
    let folder = folder();
    let (_, values) = run(folder.path(), BLOCK);
    let entry = entries(folder.path()).remove(0);
    let whole = fs::read(&entry).unwrap();
    let mut altered = whole.clone();
    *altered.last_mut().unwrap() ^= 1;
    for (bytes, mode) in
        [(&altered[..], 0o600), (&whole[..999], 0o600), (&[], 0o600), (&whole, 0o666)]
    {
        fs::write(&entry, bytes).unwrap();
        fs::set_permissions(&entry, Permissions::from_mode(mode)).unwrap();
        assert_eq!(run(folder.path(), BLOCK), (true, values.clone()));
        assert!(fs::read(&entry).unwrap() == whole);
    }
}

#[test]
fn an_unusable_folder_is_one_warning() {
    let folder = folder();
    let ran = anyshape(folder.path(), &format!("ANYSHAPE_CACHE_DIR=block.any/cache {BLOCK}"));
    assert_eq!((ran.status, ran.stderr.lines().count()), (Some(0), 1));
    assert!(ran.stderr.contains("cannot use the cache in `block.any/cache/programs`"));
}

#[test]
fn the_entries_used_longest_ago_make_room() {
    let folder = folder();
    let run = |seed: u32| {
        let text = format!(
            "anyshape 1\n%x: f32[100000] = input x\n%w: f32[100000] = random seed {seed} scale 1
             %y = add %x, %w\n output y = %y"
        );
        fs::write(folder.path().join("m.any"), text).unwrap();
        run(folder.path(), "ANYSHAPE_CACHE_MB=1 run m.any").0
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(run), [true, true, false, true, false, true]);
    assert_eq!(entries(folder.path()).len(), 2);
}

#[test]
fn processes_may_fill_and_clear_it_at_once() {
    let folder = folder();
    let expected = run(folder.path(), &format!("{BLOCK} --no-cache")).1;
    let work = || {
        for _ in 0..3 {
            assert_eq!(run(folder.path(), BLOCK).1, expected);
            cached(folder.path(), "cache clear");
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
}
