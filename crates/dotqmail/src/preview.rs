//! Saying what a delivery would do.

use nextmail_ipc::mailbox::Mailbox;
use nextmail_mail::{Outcome, Verdict, tally};
use nextmail_system::log;

use crate::Plan;
use crate::instructions::Instruction;

/// Adds a line to `listing` for each instruction, as far as a delivery could get.
pub fn preview(mailbox: &Mailbox, listing: &mut Vec<u8>) -> Result<Outcome, Outcome> {
    // The home is made sticky so that an edit can be tried in this way.
    let plan = Plan::find_with(mailbox, |_| {
        log::warning("the home directory is sticky, so its mail is being deferred");
        Ok(())
    })?;
    let (mut files, mut forwards, mut programs) = (0, 0, 0);
    for instruction in plan.instructions() {
        let (count, kind, text) = match instruction? {
            Instruction::Maildir(path) => (&mut files, "maildir ", path),
            Instruction::Mbox(path) => (&mut files, "mbox ", path),
            Instruction::Program(command) => (&mut programs, "program ", command),
            Instruction::Forward(address) => (&mut forwards, "forward ", address),
        };
        *count += 1;
        listing.extend([kind.as_bytes(), text, b"\n"].concat());
    }
    Ok(Outcome::new(Verdict::Success, tally(files, forwards, programs)))
}
