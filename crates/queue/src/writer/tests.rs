use bstr::ByteSlice;
use nextmail_system::Ids;
use tempfile::TempDir;

use super::*;
use crate::Queue;

fn new_queue() -> (TempDir, PathBuf, Queue) {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("queue");
    let queue = Queue::at(&root);
    queue
        .directories(Ids::current(), Ids::current())
        .iter()
        .for_each(|(path, ..)| fs::create_dir(path).unwrap());
    (directory, root, queue)
}

fn add(writer: &Writer, content: &[u8]) -> MessageId {
    let mut draft = writer.draft();
    content.chunks(50_000).for_each(|piece| draft.write(piece).unwrap());
    let id = draft.id;
    draft.commit(0, Origin::Local, Envelope::new("a@b".into(), ["c@d".into()])).unwrap();
    id
}

fn content(queue: &Queue, id: MessageId) -> Vec<u8> {
    let mut bytes = Vec::new();
    queue.content(&queue.load(id).unwrap().unwrap().0).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn recovery_restores_lost_and_torn_files_but_not_those_that_left() {
    let (_directory, root, queue) = new_queue();
    let writer = Writer::open(&root).unwrap();
    let [lost, torn, left] = ["lost", "torn", "left"].map(|text| add(&writer, text.as_bytes()));
    writer.remove(&[left]).unwrap();
    drop(writer);
    fs::remove_file(queue.message_path(lost)).unwrap();
    fs::write(queue.message_path(torn), "old mail").unwrap();
    fs::write(queue.message_path(left), "newer mail").unwrap();

    Writer::open(&root).unwrap();
    assert_eq!((content(&queue, lost), content(&queue, torn)), (b"lost".to_vec(), b"torn".to_vec()));
    assert_eq!(queue.ids().unwrap().len(), 2);
}

#[test]
fn a_reused_file_shows_nothing_old_and_a_wipe_leaves_nothing() {
    let (_directory, root, queue) = new_queue();
    let writer = Writer::open(&root).unwrap();
    assert!(
        writer.free_bytes().unwrap() > TIGHT_BYTES,
        "this test needs more room in the temporary directory"
    );
    for (old, new) in [(500, 1), (100_000, 40_000)] {
        writer.remove(&[add(&writer, &b"secret".repeat(old))]).unwrap();
        assert_eq!(fs::read_dir(root.join(TMP)).unwrap().count(), 1);
        let id = add(&writer, &b"later".repeat(new));
        assert_eq!(fs::read_dir(root.join(TMP)).unwrap().count(), 0);
        assert_eq!(content(&queue, id), b"later".repeat(new));
        assert!(!fs::read(queue.message_path(id)).unwrap().contains_str("secret"));
    }
    assert!(fs::read(root.join(JOURNAL)).unwrap().contains_str("secret"));
    writer.wipe().unwrap();
    assert!(!fs::read(root.join(JOURNAL)).unwrap().contains_str("secret"));
}

#[test]
fn a_full_journal_neither_refuses_mail_nor_brings_any_back() {
    let (_directory, root, queue) = new_queue();
    let writer = Writer::open(&root).unwrap();
    let large = vec![b'x'; SMALL_BYTES];
    let ids: Vec<_> = (0..400).map(|_| add(&writer, &large)).collect();
    while writer.journal.append(&[Record::Left(MessageId(0))]).is_some() {}
    writer.remove(&ids[..399]).unwrap();
    drop(writer);

    Writer::open(&root).unwrap();
    assert_eq!(queue.ids().unwrap(), ids[399..]);
    assert_eq!(content(&queue, ids[399]), large);
}

#[test]
fn an_abandoned_draft_leaves_nothing() {
    let (_directory, root, queue) = new_queue();
    let writer = Writer::open(&root).unwrap();
    writer.draft().write(&[b'x'; 2 * SMALL_BYTES]).unwrap();
    assert_eq!((queue.ids().unwrap().len(), fs::read_dir(root.join(TMP)).unwrap().count()), (0, 0));
}
