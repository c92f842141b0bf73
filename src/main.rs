//! The `anyshape` command.

fn main() -> std::process::ExitCode {
    // `verify` may open ONNX Runtime, and the user has not asked for its telemetry.
    if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none() {
        // SAFETY: no other thread has been started, so none reads the environment.
        unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    }
    anyshape::cli::main(std::env::args_os()).into()
}
