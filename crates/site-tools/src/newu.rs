//! `qmail-newu`.

use std::cell::Cell;

use bstr::{BStr, ByteSlice};
use nextmail_control::{Control, layout};
use nextmail_oneshot::Failure;

use crate::compile;

const FORM: &str = "=ADDRESS:USER:UID:GID:HOME:DASH:EXT: (or +PREFIX:...)";

struct Record {
    key: Vec<u8>,
    value: Vec<u8>,
    /// Lookups try only prefixes that end in one of these bytes.
    prefix_end: Option<u8>,
}

pub fn run() -> Result<u8, Failure> {
    let directory = nextmail_oneshot::root().join(layout::USERS);
    let (mut files, has_ended) = (Control::at(&directory), Cell::new(false));
    let records = files.list("assign", |line| {
        has_ended.set(has_ended.get() || line.starts_with(b"."));
        Ok(if has_ended.get() { None } else { Some(parse(line)?) })
    });
    files.finish()?;
    let source = directory.join("assign");
    let records = records.ok_or_else(|| compile::missing(&source))?;
    if !has_ended.get() {
        let cause = "may have been cut short; its last line must be a single dot";
        return Err(Failure::temporary(format_args!("{}: {cause}", source.display())));
    }
    compile::replace(&directory, "cdb", |table| {
        let mut prefix_ends = Vec::new();
        for Record { key, value, prefix_end } in records.into_iter().flatten() {
            table.add(&key, &value)?;
            prefix_ends.extend(prefix_end.filter(|end| !prefix_ends.contains(end)));
        }
        table.add(b"", &prefix_ends)
    })
}

fn parse(line: &BStr) -> Result<Record, String> {
    let fields: Vec<_> = line.splitn_str(8, ":").collect();
    let [[kind @ (b'=' | b'+'), name @ ..], user, uid, gid, home, dash, extension, _] = fields[..] else {
        let cause =
            if fields.len() < 8 { "has fewer than seven colons" } else { "starts with neither = nor +" };
        return Err(format!("{line:?} {cause}; write {FORM}"));
    };
    for (what, digits) in [("UID", uid), ("GID", gid)] {
        if digits.to_str_lossy().parse::<u32>().is_err() {
            return Err(format!("the {what} {:?} is not a number; write {FORM}", digits.as_bstr()));
        }
    }
    let (name, is_exact) = (name.to_ascii_lowercase(), *kind == b'=');
    Ok(Record {
        key: b"!".iter().chain(&name).copied().chain(is_exact.then_some(0)).collect(),
        value: [user, uid, gid, home, dash, extension].join(&0),
        prefix_end: name.last().copied().filter(|_| !is_exact),
    })
}
