//! Fetches models from Hugging Face, or from the mirror in `HF_ENDPOINT`.

#[allow(dead_code, reason = "not every example generates text")]
pub mod language;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use ureq::tls::{RootCerts, TlsConfig};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The path of a model's file, which is fetched unless an earlier run did.
pub fn download(repository: &str, file: &str) -> Result<PathBuf> {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("target/models").join(repository).join(file);
    if path.exists() {
        return Ok(path);
    }
    let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{hub}/{repository}/resolve/main/{file}");
    eprintln!("downloading {url}");
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
    let response =
        agent.get(&url).call().map_err(|error| format!("cannot download {url}: {error}"))?;

    // An interrupted download must not pass for the file.
    let partial = path.with_extension("partial");
    fs::create_dir_all(path.parent().ok_or("the path has a folder")?)?;
    std::io::copy(&mut response.into_body().into_reader(), &mut File::create(&partial)?)?;
    fs::rename(partial, &path)?;
    Ok(path)
}
