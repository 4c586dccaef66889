//! Where the memory for scratch comes from.
//!
//! Nothing stays in scratch between launches, so all functions share their arenas, and each variant does not hold pack
//! buffers of its own. A large arena belongs to the function that needed it instead, and is freed with it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::workspace::{Arena, Pool};
use crate::base::Result;

/// A launch whose values take more than this uses its function's own arenas.
const MOST_SHARED_BYTES: usize = 8 << 20;

/// The arenas that one function takes from.
pub(super) struct Arenas {
    /// They are freed with the last function of the process.
    shared: Arc<Pool<Arena>>,
    own: Pool<Arena>,
}

impl Arenas {
    pub fn new() -> Arenas {
        static SHARED: Mutex<Weak<Pool<Arena>>> = Mutex::new(Weak::new());
        let mut known = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = known.upgrade().unwrap_or_else(|| Arc::new(Pool::new()));
        *known = Arc::downgrade(&shared);
        Arenas { shared, own: Pool::new() }
    }

    #[inline]
    pub fn for_call(&self) -> CallArenas<'_> {
        CallArenas { pools: self, shared: None, own: None }
    }
}

/// The arenas of one call. Each is taken by the first launch that needs it, and given back when the call ends.
pub(super) struct CallArenas<'a> {
    pools: &'a Arenas,
    shared: Option<Arena>,
    own: Option<Arena>,
}

impl CallArenas<'_> {
    /// The address of room for the workers' buffers and a kernel's values together. It is valid until the next request.
    pub fn reserve(&mut self, buffer_bytes: usize, value_bytes: usize) -> Result<*mut u8> {
        let arena = if value_bytes <= MOST_SHARED_BYTES {
            self.shared.get_or_insert_with(|| self.pools.shared.take())
        } else {
            self.own.get_or_insert_with(|| self.pools.own.take())
        };
        arena.reserve(buffer_bytes.saturating_add(value_bytes))
    }
}

impl Drop for CallArenas<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(arena) = self.shared.take() {
            self.pools.shared.give_back(arena);
        }
        if let Some(arena) = self.own.take() {
            self.pools.own.give_back(arena);
        }
    }
}
