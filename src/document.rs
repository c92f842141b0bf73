//! Reads and writes the JSON files that users keep, such as tuning and calibration files. Each
//! states its format and version.

use std::io::Write;
use std::path::Path;

use anyshape_compiler::calibration::Calibration;
use anyshape_compiler::tuning::Tuning;
use anyshape_core::foreign::strip_bom;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, replace};

pub trait Document: Serialize + DeserializeOwned {
    /// The value of the `format` field.
    const FORMAT: &str;
    /// The version that is written, and the newest that is read.
    const VERSION: u32;
    /// The `anyshape` subcommand that writes it.
    const COMMAND: &str;

    /// Validates a document that has been parsed.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    /// Parses `contents`. `path` names the file in an error.
    fn read(path: &Path, contents: &[u8]) -> Result<Self> {
        Self::parse(contents).map_err(|why| unreadable(path, why))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = strip_bom(bytes);
        let foreign = format!("it is not a file that `anyshape {}` wrote", Self::COMMAND);
        let head: Head<()> =
            serde_json::from_slice(bytes).map_err(|error| format!("{foreign}: {error}"))?;
        if head.format != Self::FORMAT {
            return Err(foreign);
        } else if head.version > Self::VERSION {
            return Err(format!("it is from a newer anyshape, in version {}", head.version));
        }
        let document: Self = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        document.check().map(|()| document)
    }

    fn write(&self, path: &Path) -> Result<()> {
        let whole = Head { format: Self::FORMAT.into(), version: Self::VERSION, rest: self };
        replace::output(path, |file| {
            writeln!(file, "{}", with_short_lists(&serde_json::to_string_pretty(&whole)?))
        })
    }
}

impl Document for Tuning {
    const FORMAT: &str = "anyshape-tuning";
    const VERSION: u32 = 1;
    const COMMAND: &str = "tune";
}

impl Document for Calibration {
    const FORMAT: &str = "anyshape-calibration";
    const VERSION: u32 = 1;
    const COMMAND: &str = "calibrate";

    fn check(&self) -> Result<(), String> {
        self.validate()
    }
}

fn unreadable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot read `{}`: {why}", path.display()))
}

/// Reads a file that an option names.
pub fn contents(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| unreadable(path, error))
}

/// Puts each list of numbers on one line. No other line of indented JSON starts with a number.
fn with_short_lists(json: &str) -> String {
    let (mut text, mut after_number) = (String::new(), false);
    for line in json.lines() {
        let is_number = line.trim_start().starts_with(|c: char| c == '-' || c.is_ascii_digit());
        if is_number || after_number {
            text.extend((is_number && after_number).then_some(' '));
            text += line.trim_start();
        } else {
            text.extend((!text.is_empty()).then_some('\n'));
            text += line;
        }
        after_number = is_number;
    }
    text
}

#[derive(Serialize, Deserialize)]
struct Head<T> {
    format: String,
    version: u32,
    #[serde(flatten)]
    rest: T,
}
