//! Builds the libraries as a user would, and C programs against them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const STORED: &str = "../runtime/tests/stored";

/// The folder of the release libraries. They get their own build folder, since cargo locks the
/// test's.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c");
    let build = ["build", "--release", "--package", "anyshape-c", "--target-dir"];
    printed(Command::new(env!("CARGO")).args(build).arg(&target));
    target.join("release")
});

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn build(source: &str, library: &str) -> PathBuf {
    let program = LIBRARIES.join(Path::new(source).file_stem().unwrap());
    let flags = "-std=c99 -Wall -Wextra -Wpedantic -Werror -O2 -s -Iinclude -Wl,--gc-sections";
    let mut cc = Command::new("cc");
    cc.args(flags.split(' ')).arg(source).arg(LIBRARIES.join(library));
    printed(cc.args(["-lpthread", "-ldl", "-lm", "-o"]).arg(&program));
    program
}

#[test]
fn the_example_links_statically_in_under_three_megabytes() {
    let program = build("examples/run.c", "libanyshape_c.a");
    assert!(program.metadata().unwrap().len() < 3_000_000);
    let artifact = format!("{STORED}/version2.anyshape");
    assert_eq!(
        printed(Command::new(program).env_clear().args([&artifact, "1", "0", "77"])),
        "y: 1x2, starting with 10\ny: 0x2\ny: 77x2, starting with 10\n"
    );
}

#[test]
fn the_shared_library_does_what_the_header_says() {
    printed(Command::new(build("tests/checks.c", "libanyshape_c.so")).arg(STORED));
}
