//! The files that hold TLS keys and certificates. The supervisor opens them for the servers.

use std::fs;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

pub const DEFAULT: &str = "control/servercert.pem";
pub const BY_NAME: &str = "control/servercerts";

/// A key and its chain in PEM form, not yet parsed.
#[derive(Serialize, Deserialize)]
pub struct CertificateFile {
    pub path: PathBuf,
    /// The name that a client must ask for (SNI); `None` for the default.
    pub name: Option<String>,
    pub content: Result<BString, String>,
}

/// The files that are present, each with the name that it serves.
pub fn find() -> Vec<(PathBuf, Option<String>)> {
    let named = fs::read_dir(BY_NAME).into_iter().flatten().flatten().map(|entry| {
        (entry.path().join("servercert.pem"), Some(entry.file_name().to_string_lossy().into_owned()))
    });
    let mut found: Vec<_> = named.chain([(Path::new(DEFAULT).into(), None)]).collect();
    // A link whose target is being renewed still counts.
    found.retain(|(path, _)| path.symlink_metadata().is_ok());
    found.sort();
    found
}

pub fn read_all() -> Vec<CertificateFile> {
    let read = |(path, name): (PathBuf, _)| {
        let content = fs::read(&path).map(BString::from).map_err(|error| error.to_string());
        CertificateFile { path, name, content }
    };
    find().into_iter().map(read).collect()
}
