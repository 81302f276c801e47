//! How long the pages of a sequence that has ended are preferred to those of later ones.

use std::time::Duration;

use reflexd_step::Worth;

/// Nine tools in ten have answered by then.
const NEWCOMER_GRACE: Duration = Duration::from_secs(120);

/// Longer by about one turn. If more conversations take turns than fit, LRU evicts each just before it is needed. This way
/// some stay.
const RESIDENT_GRACE: Duration = Duration::from_secs(135);

/// Whether anything will resume where a sequence has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outlook {
    /// Its window or state cannot be trusted.
    Spoilt,
    Unlikely,
    Likely,
    /// It waits for a tool, or for pages.
    Soon,
}

impl Outlook {
    pub(super) fn worth(self) -> Option<Worth> {
        match self {
            Self::Spoilt => None,
            Self::Unlikely => Some(Worth::Chance),
            Self::Likely | Self::Soon => Some(Worth::Turn),
        }
    }

    /// For the `reused` tokens that a sequence of `len` had found on the device, and for its others.
    pub(super) fn grace(self, reused: usize, len: usize) -> [Duration; 2] {
        let own = match self {
            Self::Soon if 2 * reused >= len => RESIDENT_GRACE,
            Self::Soon => NEWCOMER_GRACE,
            Self::Spoilt | Self::Unlikely | Self::Likely => Duration::ZERO,
        };
        [RESIDENT_GRACE, own]
    }
}
