//! The keys that a new installation or domain starts with.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa;
use nextmail_control::certificates;
use nextmail_install::DOMAIN_KEYS;
use nextmail_system::{clock, disk};
use rcgen::{CertificateParams, DnType, KeyPair};

const CERTIFICATE_LIFE: std::time::Duration = std::time::Duration::from_secs(10 * 365 * 86_400);

/// Self-signed, which is enough for mail between servers.
pub fn write_certificate(host: &str) -> Result<()> {
    let (key, mut parameters) = (KeyPair::generate()?, CertificateParams::new([host.to_owned()])?);
    parameters.distinguished_name.push(DnType::CommonName, host);
    let now = rcgen::date_time_ymd(1970, 1, 1) + clock::since_epoch();
    (parameters.not_before, parameters.not_after) = (now - CERTIFICATE_LIFE / 3650, now + CERTIFICATE_LIFE);
    let pem = key.serialize_pem() + &parameters.self_signed(&key)?.pem();
    disk::replace(Path::new(certificates::DEFAULT), pem.as_bytes(), 0o600).context(certificates::DEFAULT)
}

/// RSA 2048, under the selector `default`. A key that is there stays.
pub fn write_dkim_key(domain: &str) -> Result<()> {
    let directory = Path::new(DOMAIN_KEYS).join(domain);
    let path = directory.join("default");
    if path.try_exists()? {
        return Ok(());
    }
    let key = rsa::KeyPair::generate(rsa::KeySize::Rsa2048)?.as_der()?;
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let pem = pem::encode_config(&pem::Pem::new("PRIVATE KEY", key.as_ref()), style);
    std::fs::DirBuilder::new().mode(0o700).recursive(true).create(&directory)?;
    disk::replace(&path, pem.as_bytes(), 0o600).with_context(|| path.display().to_string())
}
