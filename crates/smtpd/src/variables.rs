//! What a run script or a tcprules line says about one connection.

/// Every variable that `qmail-smtpd` acts on.
pub const HONOURED_VARIABLES: &[&str] = &[
    "ALLOW_BARELF",
    "BRTLIMIT",
    "DATABYTES",
    "DISABLETLS",
    "ERROR_FD",
    "FORCEAUTHMAILFROM",
    "FORCETLS",
    "PROTO",
    "QMAILQUEUE",
    "RBLSMTPD",
    "RELAYCLIENT",
    "SMTPAUTH",
    "SMTPS",
    "TCPLOCALHOST",
    "TCPLOCALIP",
    "TCPREMOTEHOST",
    "TCPREMOTEINFO",
    "TCPREMOTEIP",
];
