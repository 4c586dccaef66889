//! Why two ops are in different kernels.

use std::fmt;

/// `user` reads `value` from memory, where another kernel has left it.
#[derive(Clone, Copy)]
pub(crate) struct Separation<Id> {
    pub user: Id,
    pub value: Id,
    pub obstacle: Obstacle,
}

#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    WholeTensors,
    RunsAlone,
    SizesBetween,
    Cycle,
    LongAgo,
    Full,
    OtherRows,
    LongRows,
    ReadsOtherRows,
    RightMatrix,
    JoinedAnother,
}

/// "It" is the user.
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Obstacle::WholeTensors => {
                "a branch, a loop, a sort, a search, a scatter or a custom op takes and gives whole tensors"
            }
            Obstacle::RunsAlone => "a check of indices or divisors, or a write in place, is a kernel of its own",
            Obstacle::SizesBetween => "a size is read from data, or checked, between the two",
            Obstacle::Cycle => "it also needs a kernel that must run after that one",
            Obstacle::LongAgo => "that kernel runs long before it",
            Obstacle::Full => "that kernel has as many stages as one may have",
            Obstacle::OtherRows => "it does not work on the same rows",
            Obstacle::LongRows => "in that kernel its rows could be too long to stay in cache",
            Obstacle::ReadsOtherRows => "each of its rows reads more than the same row of that kernel",
            Obstacle::RightMatrix => "a product needs its whole right-hand matrix first",
            Obstacle::JoinedAnother => "it has joined the kernel of another of its operands",
        })
    }
}
