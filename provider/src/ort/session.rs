//! A session's options and its log.

use std::collections::BTreeMap;
use std::ptr::null;

use anyshape::Result;
use ort_sys::{
    OrtHardwareDevice, OrtHardwareDeviceType, OrtLogger, OrtLoggingLevel, OrtSessionOptions,
};

use super::{c_string, hidden, slice, text};

/// # Safety
///
/// `device` must be alive.
pub unsafe fn is_cpu(device: *const OrtHardwareDevice) -> bool {
    let kind = invoke!(HardwareDevice_Type(device));
    kind == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU
}

/// A copy of what we use of a session's options.
pub struct SessionOptions {
    /// The configuration entries, which include every provider's options.
    pub entries: BTreeMap<String, String>,
    /// The intra-op thread count, in which 0 is the default. `None` if it cannot be read.
    pub threads: Option<usize>,
}

impl SessionOptions {
    /// # Safety
    ///
    /// `options` must be alive.
    pub unsafe fn read(options: *const OrtSessionOptions) -> Result<Self> {
        let pairs = get!(GetSessionOptionsConfigEntries(options))?;
        let (mut keys, mut values, mut count) = (null(), null(), 0);
        invoke!(GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count));
        // SAFETY: both arrays have `count` items, and live until the pairs are released.
        let (keys, values) = unsafe { (slice(keys, count), slice(values, count)) };
        let entries = keys.iter().zip(values).map(|(&key, &value)| (text(key), text(value)));
        let entries = entries.collect();
        invoke!(ReleaseKeyValuePairs(pairs));
        Ok(Self { entries, threads: hidden::intra_op_threads(options) })
    }
}

/// A session's log.
pub struct Logger(*const OrtLogger);

impl Logger {
    /// # Safety
    ///
    /// `logger` must be alive whenever the result is used.
    pub unsafe fn new(logger: *const OrtLogger) -> Self {
        Self(logger)
    }

    pub fn info(&self, message: &str) {
        self.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, message);
    }

    pub fn warn(&self, message: &str) {
        self.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, message);
    }

    fn log(&self, level: OrtLoggingLevel, message: &str) {
        let (message, place) = (c_string(message), c"anyshape".as_ptr());
        // A log that fails has nowhere to say so.
        // The characters of a file's name have 16 bits on Windows.
        let file = b"anyshape\0".map(|it| it as ort_sys::os_char);
        let _ = call!(Logger_LogMessage(self.0, level, message.as_ptr(), file.as_ptr(), 0, place));
    }
}
