//! Why a Service is pending, or is not served as it asks.

use std::collections::HashSet;
use std::sync::Arc;

use super::objects::ServiceObject;

/// The reason of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    AddressUnavailable,
    InvalidAnnotation,
    LimitReached,
    NoNodePort,
    NoNodes,
    NoPool,
    OutsidePools,
    PoolExhausted,
    PortConflict,
    UnsupportedProtocol,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub service: Arc<ServiceObject>,
    pub problem: Problem,
}

#[derive(Default)]
pub struct Warnings {
    pub list: Vec<Warning>,
    given: HashSet<(String, Reason)>,
}

impl Warnings {
    /// Keeps a Service's first problem of each reason, as it may have a thousand ports.
    pub fn add(&mut self, service: &Arc<ServiceObject>, problem: Problem) {
        if self.given.insert((service.uid.clone(), problem.reason)) {
            self.list.push(Warning { service: service.clone(), problem });
        }
    }
}

/// A user's text, short and on one line.
pub fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(64).collect::<String>())
}
