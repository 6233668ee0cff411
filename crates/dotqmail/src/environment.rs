//! The lines that delivery puts on a message, and the variables that a `.qmail` program gets.

use bstr::{BString, ByteSlice};
use nextmail_ipc::mailbox::Target;
use nextmail_mail::Address;
use nextmail_system::clock;

pub fn delivered_to(target: &Target) -> Vec<u8> {
    let mut line = [b"Delivered-To: ", &target.local[..], b"@", &target.host].concat().replace("\n", "_");
    line.push(b'\n');
    line
}

pub fn return_path(sender: &Address) -> Vec<u8> {
    [b"Return-Path: <", &sender.quoted()[..], b">\n"].concat()
}

pub fn from_line(sender: &Address) -> Vec<u8> {
    crate::mbox::from_line(sender.as_bytes(), clock::now())
}

pub fn variables(
    target: &Target,
    sender: &Address,
    new_sender: &Address,
    default: Option<&[u8]>,
) -> Vec<(String, BString)> {
    let after_dashes =
        |count: usize| target.extension.splitn_str(count + 1, "-").nth(count).unwrap_or_default();
    let less_labels = |count: usize| target.host.rsplitn_str(count + 1, ".").last().unwrap_or_default();
    let values: [(&str, &[u8]); 17] = [
        ("USER", &target.user),
        ("HOME", &target.home),
        ("SENDER", sender.as_bytes()),
        ("NEWSENDER", new_sender.as_bytes()),
        ("RECIPIENT", &[&target.local[..], b"@", &target.host].concat()),
        ("LOCAL", &target.local),
        ("HOST", &target.host),
        ("HOST2", less_labels(1)),
        ("HOST3", less_labels(2)),
        ("HOST4", less_labels(3)),
        ("EXT", &target.extension),
        ("EXT2", after_dashes(1)),
        ("EXT3", after_dashes(2)),
        ("EXT4", after_dashes(3)),
        ("DTLINE", &delivered_to(target)),
        ("RPLINE", &return_path(sender)),
        ("UFLINE", &from_line(sender)),
    ];
    let all = values.into_iter().chain(default.map(|default| ("DEFAULT", default)));
    all.map(|(name, value)| (name.to_owned(), value.into())).collect()
}
