//! The one rule on which text of past runs may reach an upstream, for briefings and playbooks alike.

use reflexd_chat::Privacy;

#[derive(Clone, Copy)]
pub(crate) struct Sharing {
    /// Text of a higher privacy than this never reaches an upstream.
    limit: Privacy,
}

impl Sharing {
    pub(crate) fn new(shares_local: bool) -> Self {
        let limit = match shares_local {
            true => Privacy::LocalModel,
            false => Privacy::Open,
        };
        Self { limit }
    }

    pub(crate) fn may_go_upstream(self, text: Privacy) -> bool {
        text <= self.limit
    }

    /// Whether the request could take such text to an upstream that must not get it.
    pub(crate) fn could_leak(self, text: Privacy, request: Privacy) -> bool {
        request == Privacy::Open && !self.may_go_upstream(text)
    }

    /// The most private text that a model may read, if that or what it writes `could_leave`.
    pub(crate) fn max_privacy(self, could_leave: bool) -> Privacy {
        match could_leave {
            true => self.limit,
            false => Privacy::LocalPolicy,
        }
    }
}
