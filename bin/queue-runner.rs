//! queue-runner: pass bounces, or mail from smtpd, through the QMAILQUEUE program of the site.
//! Runs as: qmails or qmaild, unconfined, and only on a site that has such a program or tcprules.
//! Reads:   messages from the confined program of the same user, which cannot choose what is run;
//!          and the files that control/tcprules names, for smtpd.
//! Exits:   0 after TERM; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("queue-runner", nextmail_queue_submit::runner::run)
}
