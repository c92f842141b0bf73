//! `anyshape cache`: lists or clears the cache of compiled programs.

use clap::Subcommand;
use indicatif::HumanDuration;

use super::{example, in_bytes, say};
use crate::cache::{ENDING, Folder};
use crate::{Error, ErrorKind, Result};

#[derive(Subcommand)]
pub enum Cache {
    /// Show each compiled program, the most recently used first
    #[command(after_help = example("cache list"))]
    List,
    /// Remove them all
    #[command(after_help = example("cache clear"))]
    Clear,
}

impl Cache {
    pub fn run(self) -> Result<()> {
        let Some(folder) = Folder::locate() else { return say("the cache is turned off") };
        let place = folder.path().display();
        let failed =
            |error| Error::new(ErrorKind::File, format!("the cache in `{place}`: {error}"));
        let mut files = folder.files().map_err(failed)?;
        if let Self::Clear = self {
            files.iter().try_for_each(|file| file.remove()).map_err(failed)?;
        }
        files.retain(|file| file.ends_in(ENDING));
        let (count, total) =
            (files.len(), in_bytes(files.iter().map(|file| file.bytes).sum::<u64>()));
        let programs = format!("{count} program{}", if count == 1 { "" } else { "s" });
        if let Self::Clear = self {
            return say(format_args!("removed {programs}, {total}, from {place}"));
        }
        for file in &files {
            let (name, age) = (file.path.file_name().unwrap_or_default(), HumanDuration(file.age));
            say(format_args!("{:>10}  {}  used {age} ago", in_bytes(file.bytes), name.display()))?;
        }
        say(format_args!("{programs}, {total} of at most {}, in {place}", in_bytes(folder.bound())))
    }
}
