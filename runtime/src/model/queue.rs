//! The queue behind a batcher. It has no thread of its own: requests wait while a call runs, and then one of their
//! callers makes the next call for all of them.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Result;

pub struct Queue<R, A> {
    line: Mutex<Line<R, A>>,
    /// Tells the caller that is to make the next call of a new request.
    arrived: Condvar,
}

/// What decides how requests are joined.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_tokens: usize,
    pub max_wait: Duration,
}

#[derive(Clone, Copy)]
pub struct Demand {
    pub tokens: usize,
    /// Only requests of one class are joined.
    pub class: usize,
    /// Whether its caller is likely to be back at once, as after a step of generation.
    pub recurs: bool,
}

struct Line<R, A> {
    waiting: VecDeque<Arc<Ticket<R, A>>>,
    /// Whether some caller is gathering or making a call.
    is_busy: bool,
    /// How many recurring requests are due, and until when it pays to wait for them.
    expected: Option<(usize, Instant)>,
}

struct Ticket<R, A> {
    request: R,
    demand: Demand,
    since: Instant,
    reply: Mutex<Option<Reply<A>>>,
    replied: Condvar,
}

enum Reply<A> {
    /// `None` if the joined call failed, perhaps for another's fault.
    Answer(Option<A>),
    /// The caller is to make the next call.
    Lead,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<R, A> Ticket<R, A> {
    fn send(&self, reply: Reply<A>) {
        *lock(&self.reply) = Some(reply);
        self.replied.notify_one();
    }

    fn receive(&self) -> Reply<A> {
        let reply = self.replied.wait_while(lock(&self.reply), |reply| reply.is_none());
        reply.unwrap_or_else(PoisonError::into_inner).take().expect("it waited for one")
    }
}

/// The requests of one call. However that ends, each gets a reply and the next call gets a leader.
struct Turn<'q, R, A> {
    queue: &'q Queue<R, A>,
    tickets: Vec<Arc<Ticket<R, A>>>,
    answers: Vec<A>,
    start: Instant,
}

impl<R, A> Drop for Turn<'_, R, A> {
    fn drop(&mut self) {
        let (mut line, mut answers) = (lock(&self.queue.line), self.answers.drain(..));
        if self.tickets[0].demand.recurs {
            // A caller that misses a call waits for all of it, so the others wait for it a part of that time.
            let due =
                self.tickets.len() + line.waiting.iter().filter(|it| it.demand.recurs).count();
            line.expected = Some((due, Instant::now() + self.start.elapsed() / 2));
        }
        self.tickets.iter().for_each(|ticket| ticket.send(Reply::Answer(answers.next())));
        match line.waiting.front() {
            Some(next) => next.send(Reply::Lead),
            None => line.is_busy = false,
        }
    }
}

impl<R, A> Default for Queue<R, A> {
    fn default() -> Self {
        let line = Line { waiting: VecDeque::new(), is_busy: false, expected: None };
        Self { line: line.into(), arrived: Condvar::new() }
    }
}

impl<R, A> Queue<R, A> {
    /// Gives the answer to `request`, or `None` if its caller is to run it alone. This thread may `call` for others too.
    pub fn submit(
        &self,
        request: R,
        demand: Demand,
        limits: Limits,
        call: impl Fn(&[&R]) -> Result<Vec<A>>,
    ) -> Option<A> {
        let (reply, replied) = Default::default();
        let ticket = Arc::new(Ticket { request, demand, since: Instant::now(), reply, replied });
        let mut line = lock(&self.line);
        line.waiting.push_back(ticket.clone());
        if !std::mem::replace(&mut line.is_busy, true) {
            ticket.send(Reply::Lead);
        }
        drop(line);
        self.arrived.notify_one();
        loop {
            if let Reply::Answer(answer) = ticket.receive() {
                return answer;
            }
            let mut turn = self.gather(&ticket, limits);
            turn.answers = call(&Vec::from_iter(turn.tickets.iter().map(|it| &it.request)))
                .unwrap_or_default();
        }
    }

    /// Takes `first`, which is at the front, and the requests that can join it.
    fn gather(
        &self,
        first: &Ticket<R, A>,
        Limits { max_tokens, max_wait }: Limits,
    ) -> Turn<'_, R, A> {
        let joins = |ticket: &Ticket<R, A>| ticket.demand.class == first.demand.class;
        let has_room = |line: &Line<R, A>| {
            line.waiting.iter().filter(|it| joins(it)).map(|it| it.demand.tokens).sum::<usize>()
                < max_tokens
        };
        let mut line = lock(&self.line);
        let (due, until) =
            line.expected.filter(|_| first.demand.recurs).unwrap_or((0, first.since));
        for (enough, patience) in [(usize::MAX, max_wait), (due, until - first.since)] {
            let time = patience.saturating_sub(first.since.elapsed());
            let is_short = |line: &mut Line<R, A>| {
                has_room(line) && line.waiting.iter().filter(|it| joins(it)).count() < enough
            };
            line = self
                .arrived
                .wait_timeout_while(line, time, is_short)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        let (mut tickets, mut tokens) = (Vec::new(), 0);
        line.waiting.retain(|ticket| {
            tokens += if joins(ticket) { ticket.demand.tokens } else { 0 };
            let goes = joins(ticket) && (tickets.is_empty() || tokens <= max_tokens);
            tickets.extend(goes.then(|| ticket.clone()));
            !goes
        });
        Turn { queue: self, tickets, answers: Vec::new(), start: Instant::now() }
    }
}
