//! What the run scripts and tcprules ask for in vain, and where they are unsafe.

use std::collections::BTreeSet;

use nextmail_control::Accounts;

use crate::services::{Kind, Service};
use crate::tcprules::Rules;

/// The variables of the usual patches. These are reported even where no script is seen to export them.
#[rustfmt::skip]
const KNOWN_VARIABLES: &[&str] = &[
    "ALLOW_BARELF", "BRTLIMIT", "CHKUSER_MBXQUOTA", "CHKUSER_RCPTLIMIT", "CHKUSER_START",
    "CHKUSER_WRONGRCPTLIMIT", "DATABYTES", "DISABLETLS", "DNSBLSKIP", "DROP_PRE_GREET", "ENABLE_SPP",
    "FORCEAUTHMAILFROM", "FORCETLS", "QMAILLOCAL", "QMAILQUEUE", "QMAILREMOTE", "RBLSMTPD", "RCPTCHECK",
    "RELAYCLIENT", "REQUIRE_AUTH", "SMTPAUTH", "SMTPD_GREETDELAY", "SMTPS", "SPFBEHAVIOR", "TLSCIPHERS",
];

/// What shells, locales and run scripts set for their own use.
#[rustfmt::skip]
const PLUMBING: &[&str] = &[
    "_", "GID", "HOME", "LANG", "LANGUAGE", "LD_LIBRARY_PATH", "LOGNAME", "MAXSMTPD", "NOFILESGID", "OLDPWD",
    "PATH", "PWD", "QMAILDUID", "SHELL", "SHLVL", "TERM", "TMPDIR", "TZ", "UID", "USER",
];

/// `honoured_by_smtpd` are the variables that `qmail-smtpd` acts on.
pub fn warnings(services: &[Service], accounts: &Accounts, honoured_by_smtpd: &[&str]) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    for service in services {
        if service.is_foreign {
            warnings.insert(format!(
                "{service} is not root's or a mail account's, so its settings are passed over"
            ));
            continue;
        }
        let mut rules = Rules::default();
        let honoured = match service.kind {
            Kind::Send => &["QMAILQUEUE", "QMAILREMOTE"],
            Kind::Smtp | Kind::Qmqp | Kind::Qmtp => honoured_by_smtpd,
        };
        let is_ignored = |name: &&String| !honoured.contains(&name.as_str());
        let is_known = |name: &&String| KNOWN_VARIABLES.contains(&name.as_str());
        let exported = service
            .exported
            .iter()
            .filter(|name| !PLUMBING.contains(&name.as_str()) && !name.starts_with("LC_"));
        for name in service.variables.keys().filter(is_known).chain(exported).filter(is_ignored) {
            warnings.insert(format!("{service} sets {name}, which this release does not honour"));
        }
        if let Some(path) = service.rules() {
            match Rules::read(&path) {
                Ok(read) => rules = read,
                Err(error) => {
                    warnings
                        .insert(format!("{service} names {}, which cannot be read: {error}", path.display()));
                }
            }
            for name in rules.variables.iter().map(|(name, _)| name).filter(is_ignored) {
                let effect = if is_known(&name) { "does not honour" } else { "only passes on to add-ons" };
                warnings.insert(format!("{} sets {name}, which this release {effect}", path.display()));
            }
        }
        if service.kind != Kind::Send {
            warnings.extend(dangers(service, &rules, accounts).map(|danger| format!("{service} {danger}")));
        }
    }
    warnings
}

fn dangers(service: &Service, rules: &Rules, accounts: &Accounts) -> impl Iterator<Item = String> {
    let program = service.kind.program();
    let privilege = match service.uid() {
        Some(0) => format!("runs {program} as root and unconfined, so a break-in would own this host"),
        Some(uid) if uid == accounts.vpopmail.uid => {
            format!("runs {program} as vpopmail and unconfined, so a break-in would reach every mailbox")
        }
        _ => format!("runs {program} unconfined, so a break-in could start programs and open connections"),
    };
    let for_others = rules.for_others.as_ref();
    let admits_others = for_others.is_none_or(|rule| !rule.denies);
    let relays = service.variables.contains_key("RELAYCLIENT")
        || for_others.is_some_and(|rule| rule.variable("RELAYCLIENT").is_some());
    let is_set = |name: &str, wanted: fn(&str) -> bool| {
        service.variables.get(name).is_some_and(|value| wanted(value))
            || rules.variables.iter().any(|(found, value)| found == name && wanted(value))
    };
    // Without SMTPAUTH the script is for an older patch, which does not insist on TLS.
    let insists_on_tls = is_set("SMTPAUTH", |_| true) || is_set("FORCETLS", |value| value != "0");
    let is_in_clear = !is_set("SMTPS", |value| value != "0")
        && (!insists_on_tls || is_set("FORCETLS", |value| value == "0"));
    let is_qmqp = service.kind == Kind::Qmqp;
    let found = [
        (
            !is_qmqp && admits_others && relays,
            "sets RELAYCLIENT for everyone, so whoever can connect may relay",
        ),
        (
            is_qmqp && admits_others,
            "lets everyone connect to QMQP, which qmail relays for; NextMail takes mail only from clients \
             that a tcprules line or control/relayclients names",
        ),
        (
            service.checks_passwords() && is_in_clear,
            "is set up for AUTH without TLS, which exposes passwords",
        ),
    ];
    found.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).chain([privilege])
}
