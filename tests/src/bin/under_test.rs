//! The `anyshape` command, built here because a test can only find its own package's programs.

fn main() -> std::process::ExitCode {
    anyshape::cli::main(std::env::args_os()).into()
}
