//! What a one-shot server can tell of a recipient without `directoryd`: whose it is, but not whether
//! it exists.

use std::path::Path;
use std::sync::OnceLock;

use nextmail_control::{Control, Effect, Fault, layout};
use nextmail_directory::Routing;
use nextmail_ipc::directory::{Answer, Claim, Standing};
use nextmail_mail::{Address, domain};

use crate::SmtpdSettings;

#[derive(Default)]
pub struct LocalRouting(OnceLock<(Routing, Vec<Fault>)>);

impl LocalRouting {
    pub fn standing(&self, settings: &SmtpdSettings, address: &Address) -> Answer<Standing> {
        let (routing, faults) = self.0.get_or_init(|| Control::default().examine());
        // qmail's server reads none of these files, so a broken one counts only where it would decide.
        let decides = |fault: &&Fault| match fault.file.file_name().and_then(|name| name.to_str()) {
            _ if fault.effect != Effect::Fatal => false,
            Some("percenthack" | "envnoathost") => address.local().contains(&b'%'),
            Some("locals" | "virtualdomains") => settings.accepted_domains.is_none(),
            _ => false,
        };
        if let Some(fault) = faults.iter().find(decides) {
            return Err(fault.to_string());
        }
        let is_remote = routing.route(address).is_remote();
        let address = routing.complete(address);
        let has_directory = |name| Path::new(layout::DOMAINS).join::<String>(name).is_dir();
        let claim = if routing.names(&address) {
            Claim::ControlFiles
        } else if is_remote && domain::host_name(&address.domain_key()).is_some_and(has_directory) {
            Claim::Directory
        } else {
            Claim::Nothing
        };
        Ok(Standing { address, claim, presence: None })
    }
}
