//! The `anyshape` command.

fn main() -> std::process::ExitCode {
    anyshape::cli::main(std::env::args_os()).into()
}
