//! Which certificates of a server will do.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

#[derive(Debug)]
pub enum Verifier {
    /// Opportunistic TLS (RFC 7435): the alternative is clear text, so any certificate will do.
    /// Signatures are not checked either. One by an unverified key proves nothing, and checking it
    /// would refuse the version 1 certificates and short keys of many old servers.
    Any,
    /// One of `exact`, whatever its name and dates, or one for the server's name that leads to a root.
    Trusted { exact: Vec<CertificateDer<'static>>, roots: RootCertStore },
}

impl Verifier {
    pub fn trusting(roots: &[CertificateDer<'static>], exact: &[CertificateDer<'static>]) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        Self::Trusted { exact: exact.into(), roots: store }
    }

    pub fn connector(self) -> Result<TlsConnector, Error> {
        let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self));
        Ok(Arc::new(config.with_no_client_auth()).into())
    }
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    aws_lc_rs::default_provider().signature_verification_algorithms
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Self::Trusted { exact, roots } = self
            && !exact.contains(certificate)
        {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms().all)?;
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::Any => Ok(HandshakeSignatureValid::assertion()),
            Self::Trusted { .. } => {
                crypto::verify_tls12_signature(message, certificate, signed, &algorithms())
            }
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::Any => Ok(HandshakeSignatureValid::assertion()),
            Self::Trusted { .. } => {
                crypto::verify_tls13_signature(message, certificate, signed, &algorithms())
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
