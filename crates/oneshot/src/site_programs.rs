//! The programs that a site puts in place of `qmail-queue` and `qmail-remote`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use nextmail_control::{Control, Settings, layout};
use nextmail_system::disk;

pub const QUEUE_VARIABLE: &str = "QMAILQUEUE";
pub const REMOTE_VARIABLE: &str = "QMAILREMOTE";

/// How the supervisor tells its programs which there are. The variables above are left as the site
/// set them: a wrapper that obeys one would otherwise call itself.
const HAS_QUEUE_VARIABLE: &str = "NEXTMAIL_HAS_QUEUE_PROGRAM";
const HAS_REMOTE_VARIABLE: &str = "NEXTMAIL_HAS_REMOTE_PROGRAM";

/// Each is named by its variable, else by the control file of that name in lower case. Else it is
/// a script that has taken the usual program's place in `bin/`.
#[derive(Clone)]
pub struct SitePrograms {
    pub queue: Option<OsString>,
    pub remote: Option<OsString>,
    /// For each wait on a queue program.
    pub queue_limit: Duration,
}

impl Settings for SitePrograms {
    fn read(control: &mut Control) -> Self {
        let mut find = |variable: &str, usual: &str| {
            let in_file = || Some(OsString::from_vec(control.line(&variable.to_lowercase())?.into()));
            let named = std::env::var_os(variable).or_else(in_file).filter(|program| !program.is_empty());
            let usual = layout::in_bin(usual);
            named.or_else(|| disk::is_script(&control.root().join(&usual)).then(|| usual.into()))
        };
        Self {
            queue: find(QUEUE_VARIABLE, "qmail-queue"),
            remote: find(REMOTE_VARIABLE, "qmail-remote"),
            queue_limit: control.timeout("timeoutqmailqueue", 1200),
        }
    }
}

impl SitePrograms {
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let named = [(HAS_QUEUE_VARIABLE, &self.queue), (HAS_REMOTE_VARIABLE, &self.remote)];
        named.into_iter().filter(|(_, program)| program.is_some()).map(|(variable, _)| (variable, "1"))
    }

    /// For a confined program, which must then send its mail through a runner.
    pub fn filter_the_queue() -> bool {
        std::env::var_os(HAS_QUEUE_VARIABLE).is_some()
    }

    /// For a program of the supervisor's: whether `remote-runner` stands in for `remote-send`.
    pub fn replace_remote() -> bool {
        std::env::var_os(HAS_REMOTE_VARIABLE).is_some()
    }
}
