//! Settings in a running program, which keeps the last good value of a file that breaks.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nextmail_system::log;
use nextmail_system::watch::DirectoryWatch;
use parking_lot::Mutex;

use crate::{Control, Fault, Faults, Settings, layout};

/// Catches edits that the directory watch cannot see, such as to the target of a symbolic link.
const RECHECK: Duration = Duration::from_secs(1);

/// Settings that change when the program is told to reload.
pub struct Reloadable<T> {
    reading: Mutex<(Control, Vec<Fault>)>,
    current: Mutex<Arc<T>>,
}

impl<T: Settings> Reloadable<T> {
    pub fn load() -> Result<Self, Faults> {
        let mut control = Control::default();
        let current = Mutex::new(Arc::new(control.load()?));
        Ok(Self { reading: Mutex::new((control, Vec::new())), current })
    }

    pub fn current(&self) -> Arc<T> {
        self.current.lock().clone()
    }

    pub fn reload(&self) {
        let (control, reported) = &mut *self.reading.lock();
        let (settings, faults) = control.examine();
        faults.iter().filter(|fault| !reported.contains(fault)).for_each(log::warning);
        *reported = faults;
        *self.current.lock() = Arc::new(settings);
    }
}

/// Settings that follow their files, with no signal.
pub struct Watched<T> {
    settings: Reloadable<T>,
    watch: DirectoryWatch,
    checked: Mutex<Instant>,
}

impl<T: Settings> Watched<T> {
    pub fn load() -> Result<Self, Faults> {
        let watch = DirectoryWatch::new(Path::new(layout::CONTROL));
        Ok(Self { settings: Reloadable::load()?, watch, checked: Mutex::new(Instant::now()) })
    }

    pub fn current(&self) -> Arc<T> {
        let mut checked = self.checked.lock();
        let is_due = checked.elapsed() > RECHECK;
        if is_due {
            *checked = Instant::now();
        }
        if self.watch.may_have_changed() || is_due && self.settings.reading.lock().0.has_changed() {
            self.settings.reload();
        }
        self.settings.current()
    }
}
