//! The programs that a site puts in place of `qmail-queue` and `qmail-remote`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use nextmail_control::{Control, Settings};

pub const QUEUE_VARIABLE: &str = "QMAILQUEUE";
pub const REMOTE_VARIABLE: &str = "QMAILREMOTE";

/// Each is named by its variable, else by the control file of that name in lower case.
#[derive(Clone)]
pub struct SitePrograms {
    pub queue: Option<OsString>,
    pub remote: Option<OsString>,
}

impl Settings for SitePrograms {
    fn read(control: &mut Control) -> Self {
        let mut find = |variable: &str| {
            let in_file = || Some(OsString::from_vec(control.line(&variable.to_lowercase())?.into()));
            std::env::var_os(variable).or_else(in_file).filter(|program| !program.is_empty())
        };
        Self { queue: find(QUEUE_VARIABLE), remote: find(REMOTE_VARIABLE) }
    }
}

impl SitePrograms {
    /// How the supervisor tells its programs.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &OsString)> {
        let named = [(QUEUE_VARIABLE, &self.queue), (REMOTE_VARIABLE, &self.remote)];
        named.into_iter().filter_map(|(variable, program)| Some((variable, program.as_ref()?)))
    }

    /// For a confined program, which must then send its mail through a runner.
    pub fn filter_the_queue() -> bool {
        is_set(QUEUE_VARIABLE)
    }

    /// For a program of the supervisor's: whether `remote-runner` stands in for `remote-send`.
    pub fn replace_remote() -> bool {
        is_set(REMOTE_VARIABLE)
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|program| !program.is_empty())
}
