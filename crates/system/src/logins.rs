//! Who is logged in, as utmp has it.

/// The terminals of `user`, by their names under `/dev`.
pub fn terminals(user: &[u8]) -> Vec<Vec<u8>> {
    static READING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let text = |field: &[libc::c_char]| -> Vec<u8> {
        field.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect()
    };
    let (_reading, mut found) = (READING.lock(), Vec::new());
    // SAFETY: the lock keeps other threads from the library's one record, which is copied before the next call.
    unsafe {
        libc::setutxent();
        while let Some(record) = libc::getutxent().as_ref() {
            if record.ut_type == libc::USER_PROCESS && text(&record.ut_user) == user {
                found.push(text(&record.ut_line));
            }
        }
        libc::endutxent();
    }
    found
}
