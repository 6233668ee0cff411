//! `maildirmake`.

use nextmail_maildir::Maildir;
use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let [path, ..] = &crate::arguments()[..] else {
        return Err(Failure::permanent("usage: maildirmake directory"));
    };
    crate::make_files_private();
    std::fs::create_dir(path)
        .and_then(|()| Maildir::at(path).create())
        .map_err(|error| Failure::temporary(format_args!("cannot make {}: {error}", path.display())))?;
    Ok(0)
}
