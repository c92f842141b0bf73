//! `anyshape new-op`: creates a project for a user's operator from templates.

use std::fs;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::{say, usage};
use crate::{Error, ErrorKind, Result};

#[derive(Args)]
pub struct NewOp {
    /// The folder to make, whose name also names the operator: moving-mean gives MovingMean
    name: PathBuf,
    /// The language of the operator
    #[arg(long, default_value = "rust")]
    lang: Language,
    /// The operator's ONNX domain
    #[arg(long, default_value = "com.example")]
    domain: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    C,
}

/// Each file's place in the project, and its template.
macro_rules! templates {
    ($($place:literal: $template:literal,)*) => {
        &[$(($place, include_str!($template))),*]
    };
}

const COMMON: &[(&str, &str)] = templates! {
    ".gitignore": "common/gitignore.in",
    "README.md": "common/README.md.in",
    "example.any": "common/example.any.in",
    "pyproject.toml": "common/pyproject.toml.in",
    "setup.py": "common/setup.py.in",
    "python/anyshape_op_{{name}}/__init__.py": "common/init.py.in",
};

const RUST: &[(&str, &str)] = templates! {
    "Cargo.toml": "rust/Cargo.toml.in",
    "Makefile": "rust/Makefile.in",
    "src/lib.rs": "rust/lib.rs.in",
    "anyshape-plugin/Cargo.toml": "rust/plugin.toml.in",
};

const C: &[(&str, &str)] = templates! {
    "Makefile": "c/Makefile.in",
    "src/operator.c": "c/operator.c.in",
    "src/test.c": "c/test.c.in",
};

/// Whether `text` is words of ASCII letters and digits with these marks between, and starts with a letter.
fn is_name(text: &str, marks: &[char]) -> bool {
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    text.starts_with(|first: char| first.is_ascii_alphabetic()) && text.split(marks).all(is_word)
}

impl NewOp {
    pub fn run(self) -> Result<()> {
        let name = self.name.file_name().unwrap_or_default().to_string_lossy();
        if !is_name(&name, &['-', '_']) {
            return Err(usage(format!(
                "`{name}` cannot name an operator: write it as in moving-mean"
            )));
        } else if !is_name(&self.domain, &['.', '-', '_']) {
            return Err(usage(format!("`{}` is not a domain such as com.example", self.domain)));
        }
        let words = name.split(['-', '_']).map(|word| word[..1].to_uppercase() + &word[1..]);
        let operator = format!("{}.{}", self.domain, words.collect::<String>());
        let (own, source) = match self.lang {
            Language::Rust => (RUST, "src/lib.rs"),
            Language::C => (C, "src/operator.c"),
        };
        let fill = |text: &str| {
            text.replace("{{name}}", &name.to_lowercase().replace('-', "_"))
                .replace("{{operator}}", &operator)
                .replace("{{source}}", source)
                .replace("{{version}}", env!("CARGO_PKG_VERSION"))
                .replace("{{rules}}", include_str!("common/rules.mk.in").trim_end())
        };
        let filled = COMMON.iter().chain(own).map(|(place, text)| (fill(place), fill(text)));
        let copied = anyshape_plugin::SOURCES.iter().filter_map(|&(place, text)| match self.lang {
            Language::Rust => Some((format!("anyshape-plugin/{place}"), text.to_owned())),
            Language::C => place.ends_with(".h").then(|| (place.to_owned(), text.to_owned())),
        });
        let folder = self.name.display();
        self.write(filled.chain(copied)).map_err(|error| {
            Error::new(ErrorKind::File, format!("cannot make `{folder}`: {error}"))
        })?;
        say(format_args!(
            "made `{folder}`, with the operator {operator} in {source}; `make test` there builds and tests it"
        ))
    }

    fn write(&self, files: impl Iterator<Item = (String, String)>) -> std::io::Result<()> {
        // This fails if the folder exists, so nothing is overwritten.
        fs::create_dir(&self.name)?;
        for (place, text) in files {
            let path = self.name.join(place);
            fs::create_dir_all(path.parent().unwrap_or(&self.name))?;
            fs::write(path, text)?;
        }
        Ok(())
    }
}
