//! The JSON files that users keep, each with a name for its format and a version.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, replace};

pub trait Document: Serialize + DeserializeOwned {
    /// The value of the `format` field.
    const FORMAT: &str;
    /// The version that is written, and the newest that is read.
    const VERSION: u32;
    /// The command that writes it.
    const COMMAND: &str;

    fn read(path: &Path) -> Result<Self> {
        let refuse = |why: &dyn Display| {
            Error::new(ErrorKind::File, format!("cannot read `{}`: {why}", path.display()))
        };
        let bytes = std::fs::read(path).map_err(|error| refuse(&error))?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let foreign = format!("it is not a file that `anyshape {}` wrote", Self::COMMAND);
        let head: Head<()> = serde_json::from_slice(bytes)
            .map_err(|error| refuse(&format!("{foreign}: {error}")))?;
        if head.format != Self::FORMAT {
            return Err(refuse(&foreign));
        } else if head.version > Self::VERSION {
            return Err(refuse(&format!(
                "it is from a newer anyshape, in version {}",
                head.version
            )));
        }
        serde_json::from_slice(bytes).map_err(|error| refuse(&error))
    }

    fn write(&self, path: &Path) -> Result<()> {
        let whole = Head { format: Self::FORMAT.into(), version: Self::VERSION, rest: self };
        replace::output(path, |file| writeln!(file, "{}", serde_json::to_string_pretty(&whole)?))
    }
}

#[derive(Serialize, Deserialize)]
struct Head<T> {
    format: String,
    version: u32,
    #[serde(flatten)]
    rest: T,
}
