//! Who is sending, and how they want it done, according to the environment.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use bstr::{BString, ByteSlice};
use nextmail_control::Control;
use nextmail_mail::Address;
use nextmail_oneshot::Failure;

pub struct Caller {
    pub user: BString,
    pub host: Option<BString>,
    pub name: Option<BString>,
    /// For the envelope; they default to `user` and `host`.
    pub sender_user: Option<BString>,
    pub sender_host: Option<BString>,
    letters: BString,
    lists_file: Option<PathBuf>,
}

/// The letters of `QMAILINJECT`.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Wish {
    NameAsComment = b'c',
    DiscardFrom = b'f',
    DiscardMessageId = b'i',
    DiscardReturnPath = b's',
    SenderPerMessage = b'm',
    SenderPerRecipient = b'r',
}

impl Caller {
    pub fn from_environment() -> Self {
        Self {
            user: variable(&["QMAILUSER", "MAILUSER", "USER", "LOGNAME"]).unwrap_or("anonymous".into()),
            host: variable(&["QMAILHOST", "MAILHOST"]),
            name: variable(&["QMAILNAME", "MAILNAME", "NAME"]),
            sender_user: variable(&["QMAILSUSER"]),
            sender_host: variable(&["QMAILSHOST"]),
            letters: variable(&["QMAILINJECT"]).unwrap_or_default(),
            lists_file: std::env::var_os("QMAILMFTFILE").map(PathBuf::from),
        }
    }

    pub fn wishes(&self, wish: Wish) -> bool {
        self.letters.contains(&(wish as u8))
    }

    /// The keys of the mailing lists that the caller reads.
    pub fn subscriptions(&self) -> Result<Vec<BString>, Failure> {
        let Some((directory, name)) =
            self.lists_file.as_ref().and_then(|path| path.parent().zip(path.file_name()))
        else {
            return Ok(Vec::new());
        };
        let name = name.to_str().ok_or(Failure::temporary("QMAILMFTFILE: the file's name is not UTF-8"))?;
        let mut files = Control::at(directory);
        let lists = files.list(name, |entry| Ok(Address::new(entry.as_bytes()).key()));
        files.finish()?;
        Ok(lists.unwrap_or_default())
    }
}

/// The first of these that is set, even to nothing.
pub fn variable(names: &[&str]) -> Option<BString> {
    names.iter().find_map(std::env::var_os).map(|value| value.into_vec().into())
}

/// Text that cannot end the field it is put in. ESC stays, since ISO-2022-JP is made of it.
pub fn one_line(text: &[u8]) -> Vec<u8> {
    text.iter()
        .map(|&byte| if byte.is_ascii_control() && !b"\t\x1b".contains(&byte) { b' ' } else { byte })
        .collect()
}
