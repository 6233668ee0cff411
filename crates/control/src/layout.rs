//! Where things are, under the installation's root.

use std::path::{Path, PathBuf};

pub const ROOT_VARIABLE: &str = "NEXTMAIL_ROOT";
/// How the argument of `qmail-start` reaches `directoryd`.
pub const DEFAULT_DELIVERY_VARIABLE: &str = "NEXTMAIL_DEFAULT_DELIVERY";
pub const DEFAULT_ROOT: &str = "/var/qmail";

pub const ALIAS: &str = "alias";
pub const BIN: &str = "bin";
pub const CONTROL: &str = "control";
pub const DIRECTORY: &str = "directory";
pub const DOMAINS: &str = "domains";
pub const QUEUE: &str = "queue";
pub const RUN: &str = "run";
pub const USERS: &str = "users";

/// While this file exists the queue is changing hands, and NextMail does not start.
pub const HANDOVER_MARK: &str = "run/changing-hands";
pub const SUPERVISOR_LOCK: &str = "run/supervisor.lock";
/// Rewritten after each change to the directory, so that `smtpd` drops what it remembers.
pub const CHANGE_NOTICE: &str = "run/changed";
pub const DIRECTORY_SOCKET: &str = "run/directoryd";
pub const MANAGER_SOCKET: &str = "run/queue-manager";
pub const REMOTE_SOCKET: &str = "run/remote-send";
pub const BOUNCE_RUNNER_SOCKET: &str = "run/queue-runner.bounces";
pub const SMTP_RUNNER_SOCKET: &str = "run/queue-runner.smtp";
pub const SUBMIT_SOCKET: &str = "run/queue-submit";

pub fn in_bin(name: impl AsRef<Path>) -> PathBuf {
    Path::new(BIN).join(name)
}

pub fn in_control(name: impl AsRef<Path>) -> PathBuf {
    Path::new(CONTROL).join(name)
}
