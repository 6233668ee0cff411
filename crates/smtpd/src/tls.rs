//! The certificates in service. The supervisor sends the daemon their files, and again whenever they change.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use nextmail_control::certificates::{self, CertificateFile};
use nextmail_ipc::Link;
use nextmail_mail::domain;
use nextmail_system::log;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

/// Room for some thousands of names.
const FRAME_LIMIT: usize = 64 << 20;

pub struct Certificates {
    keys: Arc<Keys>,
    with_tickets: TlsAcceptor,
    without_tickets: TlsAcceptor,
}

/// By the name that a client asks for; `None` is the default.
#[derive(Debug, Default)]
struct Keys(Mutex<HashMap<Option<Vec<u8>>, Arc<CertifiedKey>>>);

pub fn parse_certificate(file: &CertificateFile) -> anyhow::Result<CertifiedKey> {
    let parse = || {
        let pem = file.content.as_ref().map_err(|cause| anyhow::anyhow!("cannot be read: {cause}"))?;
        let chain =
            CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().context("is not valid PEM")?;
        anyhow::ensure!(!chain.is_empty(), "holds no certificate");
        let key = PrivateKeyDer::from_pem_slice(pem)
            .context("holds no private key; put the key and the chain in it")?;
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).context("cannot be used")
    };
    parse().with_context(|| file.path.display().to_string())
}

impl Certificates {
    pub fn follow(supervisor: Link) -> anyhow::Result<Self> {
        let (mut supervisor, keys) = (supervisor.with_limit(FRAME_LIMIT), Arc::new(Keys::default()));
        keys.update(supervisor.receive()?);
        let updated = keys.clone();
        thread::spawn(move || {
            std::iter::from_fn(|| supervisor.receive().ok()).for_each(|files| updated.update(files))
        });
        Self::serving(keys)
    }

    /// Those that this user can read. It is no fault if there are none.
    pub fn readable() -> anyhow::Result<Option<Self>> {
        let (keys, mut files) = (Arc::new(Keys::default()), certificates::read_all());
        files.retain(|file| file.content.is_ok());
        keys.update(files);
        let has_any = !keys.0.lock().is_empty();
        has_any.then(|| Self::serving(keys)).transpose()
    }

    fn serving(keys: Arc<Keys>) -> anyhow::Result<Self> {
        // rustls sends its tickets only after the client's Finished, which Microsoft's servers need.
        let provider = Arc::new(aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.with_no_client_auth().with_cert_resolver(keys.clone());
        let mut plain = config.clone();
        (plain.send_tls13_tickets, plain.session_storage) = (0, Arc::new(NoServerSessionStorage {}));
        Ok(Self { keys, with_tickets: Arc::new(config).into(), without_tickets: Arc::new(plain).into() })
    }

    pub fn has_any(&self) -> bool {
        !self.keys.0.lock().is_empty()
    }

    pub fn acceptor(&self, issues_tickets: bool) -> &TlsAcceptor {
        if issues_tickets { &self.with_tickets } else { &self.without_tickets }
    }
}

impl Keys {
    fn update(&self, files: Vec<CertificateFile>) {
        let keep = |file: &CertificateFile| {
            let name = file.name.as_ref().map(|name| domain::key(name.as_bytes()).into());
            let parsed = parse_certificate(file).map(Arc::new).map_err(|error| {
                log::warning(format_args!("{error:#}; keeping the last good certificate, if any"));
            });
            parsed.ok().or_else(|| self.0.lock().get(&name).cloned()).map(|key| (name, key))
        };
        let fresh = files.iter().filter_map(keep).collect();
        *self.0.lock() = fresh;
    }
}

impl ResolvesServerCert for Keys {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let keys = self.0.lock();
        let named = keys.get(&hello.server_name().map(|name| name.to_ascii_lowercase().into_bytes()));
        // Between mail servers, a certificate for the wrong name is better than no TLS.
        named.or_else(|| keys.get(&None)).or_else(|| keys.values().next()).cloned()
    }
}
