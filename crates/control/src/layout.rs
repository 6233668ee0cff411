//! Where things are, under the installation's root.

pub const ROOT_VARIABLE: &str = "NEXTMAIL_ROOT";
pub const DEFAULT_ROOT: &str = "/var/qmail";

pub const ALIAS: &str = "alias";
pub const BIN: &str = "bin";
pub const CONTROL: &str = "control";
pub const DIRECTORY: &str = "directory";
pub const DOMAINS: &str = "domains";
pub const QUEUE: &str = "queue";
pub const RUN: &str = "run";
pub const USERS: &str = "users";

pub const SUPERVISOR_LOCK: &str = "run/supervisor.lock";
/// Rewritten after each change to the directory, so that `smtpd` drops what it remembers.
pub const CHANGE_NOTICE: &str = "run/changed";
pub const DIRECTORY_SOCKET: &str = "run/directoryd";
pub const MANAGER_SOCKET: &str = "run/queue-manager";
pub const REMOTE_SOCKET: &str = "run/remote-send";
pub const SUBMIT_SOCKET: &str = "run/queue-submit";
