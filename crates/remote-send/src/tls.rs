//! How much TLS each host must have: `control/tlshosts/` and `control/notlshosts/`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::{fs, io};

use nextmail_control::Control;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_rustls::TlsConnector;

use crate::verifier::Verifier;

type Certificates = Arc<[CertificateDer<'static>]>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Security {
    Clear,
    Optional,
    /// By the host's own file if it has one, else by the system's roots.
    Verified {
        host: String,
        trusted: Option<Certificates>,
    },
}

pub struct Policy {
    /// A broken file trusts nobody, so its host's mail waits.
    trusted: HashMap<String, Certificates>,
    is_exhaustive: bool,
    in_clear: HashSet<String>,
    /// Each is made when first needed, since reading the system's roots is slow.
    connectors: Mutex<HashMap<Security, TlsConnector>>,
}

impl Policy {
    pub fn read(control: &mut Control) -> Self {
        let names = names_in(control, "tlshosts");
        let mut trusted = HashMap::new();
        for host in names.iter().filter_map(|name| name.strip_suffix(".pem")) {
            let file = format!("tlshosts/{host}.pem");
            let read = CertificateDer::pem_file_iter(control.path(&file)).and_then(Iterator::collect);
            let certificates = match read {
                Ok(found) if Vec::is_empty(&found) => Err("holds no certificate in PEM form".into()),
                read => read.map_err(|error| format!("cannot be read: {error}")),
            };
            let certificates = certificates.map_err(|cause| control.complain(&file, cause));
            trusted.insert(host.to_lowercase(), certificates.unwrap_or_default().into());
        }
        Self {
            trusted,
            is_exhaustive: names.iter().any(|name| name == "exhaustivelist"),
            in_clear: names_in(control, "notlshosts").iter().map(|name| name.to_lowercase()).collect(),
            connectors: Mutex::default(),
        }
    }

    /// Nothing lets a password cross the network in clear text, or go to a host that is not verified.
    pub fn security(&self, host: &str, guards_password: bool) -> Security {
        let host = host.trim_end_matches('.').to_lowercase();
        match self.trusted.get(&host).cloned() {
            trusted if trusted.is_some() || guards_password => Security::Verified { host, trusted },
            _ if self.is_exhaustive || self.in_clear.contains(&host) => Security::Clear,
            _ => Security::Optional,
        }
    }

    pub fn connector(&self, security: &Security) -> io::Result<TlsConnector> {
        let mut connectors = self.connectors.lock();
        if let Some(connector) = connectors.get(security) {
            return Ok(connector.clone());
        }
        let verifier = match security {
            Security::Clear | Security::Optional => Verifier::Any,
            Security::Verified { trusted: Some(trusted), .. } => Verifier::trusting(trusted, trusted),
            Security::Verified { host, trusted: None } => {
                match &rustls_native_certs::load_native_certs().certs[..] {
                    [] => {
                        let cause = format!(
                            "this system trusts no certificate, and control/tlshosts/{host}.pem is missing"
                        );
                        return Err(io::Error::other(cause));
                    }
                    roots => Verifier::trusting(roots, &[]),
                }
            }
        };
        let connector = verifier.connector().map_err(io::Error::other)?;
        connectors.insert(security.clone(), connector.clone());
        Ok(connector)
    }
}

fn names_in(control: &mut Control, directory: &str) -> Vec<String> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(control.path(directory)).and_then(|entries| entries.map(name).collect()).unwrap_or_else(
        |error| {
            if error.kind() != io::ErrorKind::NotFound {
                control.complain(directory, format!("cannot be listed: {error}"));
            }
            Vec::new()
        },
    )
}
