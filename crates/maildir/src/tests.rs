use tempfile::TempDir;

use super::*;

fn new_maildir() -> (TempDir, Maildir) {
    let home = tempfile::tempdir().unwrap();
    let maildir = Maildir::at(home.path().join("Maildir"));
    maildir.create().unwrap();
    (home, maildir)
}

fn deliver(maildir: &Maildir, size: usize) -> bool {
    let mut batch = Batch::default();
    match batch.add(maildir, b"", &mut &vec![b'x'; size][..], size as u64) {
        Ok(ticket) => batch.commit(ticket).map(|()| true).unwrap(),
        Err(NotDelivered::OverQuota) => false,
        Err(NotDelivered::Io(error)) => panic!("{error}"),
    }
}

fn add_folder(maildir: &Maildir, name: &str) -> Maildir {
    let folder = Maildir::at(maildir.path().join(name));
    folder.create().unwrap();
    folder
}

#[test]
fn a_message_that_ends_early_or_is_not_committed_leaves_nothing() {
    let (_home, maildir) = new_maildir();
    assert!(Batch::default().add(&maildir, b"head\n", &mut &b"short"[..], 100).is_err());
    assert!(Batch::default().add(&maildir, b"head\n", &mut &b"whole"[..], 5).is_ok());
    for part in ["tmp", "new"] {
        assert_eq!(fs::read_dir(maildir.path().join(part)).unwrap().count(), 0);
    }
}

#[test]
fn parallel_deliveries_fill_a_quota_exactly() {
    let (_home, maildir) = new_maildir();
    let maildir = maildir.with_quota(Quota { bytes: 1000, messages: 0 });
    let delivered = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..30).map(|_| scope.spawn(|| deliver(&maildir, 100))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).filter(|&fitted| fitted).count()
    });
    assert_eq!((delivered, maildir.room().unwrap()), (10, Some(0)));
}

#[test]
fn a_batch_that_outgrows_the_quota_keeps_what_fits() {
    let (_home, maildir) = new_maildir();
    let (maildir, mut batch) = (maildir.with_quota(Quota { bytes: 10, messages: 0 }), Batch::default());
    let tickets = [4, 4, 4, 2].map(|size| batch.add(&maildir, b"", &mut &b"text"[..size], size as u64).ok());
    assert_eq!(
        tickets.map(|ticket| ticket.is_some_and(|ticket| batch.commit(ticket).is_ok())),
        [true, true, false, true]
    );
    assert_eq!(fs::read_dir(maildir.path().join("new")).unwrap().count(), 3);
}

#[test]
fn a_doubtful_maildirsize_is_recounted_without_trash() {
    let (_home, maildir) = new_maildir();
    assert!(deliver(&maildir, 100) && deliver(&add_folder(&maildir, ".Work"), 20));
    assert!(deliver(&add_folder(&maildir, ".Trash"), 500));
    fs::write(maildir.path().join("cur/no-size-in-name:2,S"), "123").unwrap();
    for changes in ["", "-5 -1\n", "900 1\n900 1\n", "junk\n", &"0 0\n".repeat(2000)] {
        fs::write(maildir.path().join("maildirsize"), format!("1000S,9C\r\n{changes}")).unwrap();
        assert_eq!(maildir.room().unwrap(), Some(877), "{changes:.20}");
    }
    assert_eq!(fs::read_to_string(maildir.path().join("maildirsize")).unwrap(), "1000S,9C\n123 3\n");
}

#[test]
fn folders_are_found_by_their_shown_name_and_charge_their_parent() {
    let (_home, maildir) = new_maildir();
    let maildir = maildir.with_quota(Quota { bytes: 0, messages: 1 });
    let work = add_folder(&maildir, ".&BCAEMAQxBD4EQgQw-");
    add_folder(&maildir, ".Trash");
    let found = maildir.folder("РАБОТА".as_bytes()).unwrap().unwrap();
    assert_eq!(found.path(), work.path());
    for name in ["", ".", "./new", "../Maildir", "trash", "other"] {
        assert!(maildir.folder(name.as_bytes()).unwrap().is_none(), "{name}");
    }
    assert!(deliver(&found, 10));
    assert!(!deliver(&maildir, 10));
}
