//! Logs. Each goes to `tracing`, and to stderr too if `TRACEKILN_LOG` names its topic.

use std::fmt;

use super::{folder, say, switches};

macro_rules! topics {
    ($($topic:ident $name:literal)*) => {
        #[derive(Clone, Copy, PartialEq)]
        pub(crate) enum Topic {
            $($topic),*
        }

        impl Topic {
            const ALL: &[Topic] = &[$(Topic::$topic),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Topic::$topic => $name),*
                }
            }

            pub const fn target(self) -> &'static str {
                match self {
                    $(Topic::$topic => concat!("tracekiln::", $name)),*
                }
            }
        }
    };
}

topics! {
    Graph "graph"
    Guards "guards"
    Recompiles "recompiles"
    GraphBreaks "graph_breaks"
    Schedule "schedule"
    OutputCode "output_code"
    Cache "cache"
    Load "load"
    Autotune "autotune"
}

impl Topic {
    /// A misspelt name must not stop a program, so it is reported and skipped.
    pub(super) fn parse_list(list: &str) -> Vec<Topic> {
        let named = |name: &str| {
            let topics: Vec<Topic> = Topic::ALL.iter().copied().filter(|t| name == "all" || name == t.name()).collect();
            if topics.is_empty() {
                let known = Topic::ALL.iter().map(|topic| topic.name()).collect::<Vec<_>>().join(", ");
                say(format_args!("TRACEKILN_LOG names {name:?}, but the topics are {known} and all"));
            }
            topics
        };
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).flat_map(named).collect()
    }

    pub fn is_shown(self) -> bool {
        switches().topics.contains(&self)
    }

    /// The others have files of their own in the debug folder.
    fn is_event(self) -> bool {
        !matches!(self, Topic::Graph | Topic::Guards | Topic::Schedule | Topic::OutputCode)
    }

    /// Whether anything but a subscriber wants it.
    pub fn is_kept(self) -> bool {
        self.is_shown() || self.is_event() && folder::root().is_some()
    }

    #[cold]
    pub fn keep(self, message: fmt::Arguments<'_>) {
        if self.is_shown() {
            say(format_args!("[{}] {message}", self.name()));
        }
        if self.is_event() {
            folder::note(self.name(), &message.to_string());
        }
    }
}

/// Logs a message, whose arguments are evaluated only if it is wanted.
macro_rules! log {
    ($topic:ident, $level:ident, $($message:tt)+) => {
        if !$crate::base::observe::folder::is_muted() {
            use $crate::base::observe::Topic;
            tracing::event!(target: Topic::$topic.target(), tracing::Level::$level, $($message)+);
            if Topic::$topic.is_kept() {
                Topic::$topic.keep(format_args!($($message)+));
            }
        }
    };
}

/// Whether a topic's messages are wanted at the level of debugging.
#[cfg_attr(not(feature = "compiler"), allow(unused_macros))]
macro_rules! is_logged {
    ($topic:ident) => {{
        use $crate::base::observe::{Topic, folder};
        !folder::is_muted()
            && (Topic::$topic.is_shown() || tracing::enabled!(target: Topic::$topic.target(), tracing::Level::DEBUG))
    }};
}

/// Makes a guard, for whose life a stage has a span, and is timed for the debug folder.
macro_rules! stage {
    ($name:literal) => {
        (
            tracing::debug_span!(target: "tracekiln::stages", $name).entered(),
            $crate::base::observe::folder::Stopwatch::start($name),
        )
    };
}

pub(crate) use {is_logged, log, stage};
