//! The machine that the driver pretends to have, and what has been done with it.

use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::memory::Global;

/// The settings in `ANYSHAPE_EMULATOR`, such as `capability=8 devices=2 report`.
pub struct Settings {
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub version: i32,
    /// With -1, `cuInit` fails with a code that no driver has yet.
    pub devices: i32,
    /// The major compute capability.
    pub capability: i32,
    /// The bytes of device memory.
    pub memory: usize,
    /// Whether to refuse to instantiate graphs.
    pub no_graphs: bool,
    /// Whether to check launches without running them.
    pub idle: bool,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let mut settings = Settings {
        version: 12040,
        devices: 1,
        capability: 9,
        memory: 8 << 30,
        no_graphs: false,
        idle: false,
    };
    for word in std::env::var("ANYSHAPE_EMULATOR").unwrap_or_default().split_whitespace() {
        match word.split_once('=').map_or((word, None), |(key, n)| (key, n.parse::<i64>().ok())) {
            ("version", Some(number)) => settings.version = number as i32,
            ("devices", Some(number)) => settings.devices = number as i32,
            ("capability", Some(number)) => settings.capability = number as i32,
            ("memory", Some(number)) => settings.memory = number as usize,
            ("no-graphs", None) => settings.no_graphs = true,
            ("idle", None) => settings.idle = true,
            // SAFETY: the handler must outlive the process, and the runtime never closes the driver.
            ("report", None) => _ = unsafe { libc::atexit(report) },
            _ => panic!("unknown setting `{word}` in ANYSHAPE_EMULATOR"),
        }
    }
    settings
});

#[derive(Default)]
pub struct Machine {
    pub memory: Global,
    pub has_started: bool,
    /// The device whose context was retained last.
    pub device: i32,
    /// The architecture of the module that was loaded last.
    pub architecture: String,
    /// The handles, allocations, pushed contexts and capture modes that have not been given back.
    pub live: i64,
    /// The instructions that warps have executed.
    pub instructions: u64,
    pub graphs: usize,
    pub replays: usize,
    /// The launches and graph edges that let a kernel start early.
    pub overlaps: usize,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);
    MACHINE.lock().expect("a panic in a call aborts the process")
}

extern "C" fn report() {
    let Machine { architecture, device, graphs, replays, overlaps, live, .. } = &*machine();
    eprintln!(
        "sm_{architecture} on device {device}, {graphs} graphs launched {replays} times, \
         {overlaps} overlaps, {live} leaks"
    );
}
