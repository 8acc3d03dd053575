package sandyard

import (
	"context"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/status"
)

// A stream that was answered and lasted this long counts as progress, even if it had nothing to say.
const healthy = 500 * time.Millisecond

// A policy says whether a request may be sent twice. One that never left is always tried again.
type policy bool

const (
	once       policy = false
	repeatable policy = true
)

// An allowance is the retries of one call or stream.
type allowance struct {
	client *Client
	policy policy
	// How long to keep trying while the server has not got the call, and without progress once it may have.
	connect, reconnect time.Duration

	maybeDelivered, retried, streaming, guestFailed bool
	answeredAt, failingSince                        time.Time
	pause                                           time.Duration
}

func (c *Client) allow(policy policy) *allowance {
	a := &allowance{client: c, policy: policy, connect: c.connectTimeout, reconnect: c.reconnectTimeout}
	// A server that is absent from the first call on is more likely a mistake than a restart.
	if c.used.Swap(true) && a.connect == 0 {
		a.connect = 3 * time.Second
	}
	return a
}

// progress restores the whole allowance.
func (a *allowance) progress() {
	a.failingSince, a.pause, a.guestFailed = time.Time{}, 0, false
}

// answered notes that this attempt has opened a stream.
func (a *allowance) answered() {
	if a.answeredAt.IsZero() {
		a.answeredAt = time.Now()
	}
	a.streaming, a.maybeDelivered = true, true
}

// recover waits until the next attempt is due, or returns the error to report.
func (a *allowance) recover(ctx context.Context, err error, sent bool) error {
	if err := ended(ctx); err != nil {
		return err
	}
	if a.client.closed.Load() {
		return ErrFailedPrecondition.saying("this client has been closed")
	}
	if !a.answeredAt.IsZero() && time.Since(a.answeredAt) > healthy {
		a.failingSince, a.pause = time.Time{}, 0
	}
	a.answeredAt = time.Time{}
	if a.failingSince.IsZero() {
		a.failingSince = time.Now()
	}
	failure := status.Convert(err)
	retry, limit := a.isWorthRetrying(failure, sent), a.connect
	if a.maybeDelivered {
		limit = a.reconnect
	}
	if !retry || time.Since(a.failingSince) >= limit {
		return translate(failure, sent, a.client.address)
	}
	a.retried = true
	a.pause = min(max(2*a.pause, 20*time.Millisecond), 500*time.Millisecond)
	select {
	case <-time.After(a.pause - rand.N(a.pause/2)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (a *allowance) isWorthRetrying(failure *status.Status, sent bool) bool {
	switch found := sentByServer(failure); {
	case found != nil && found.Is(ErrGuest) && a.streaming && !a.guestFailed:
		// Either the way into the sandbox broke, or the sandbox died. Asking once more tells which.
		a.guestFailed = true
		return a.policy == repeatable
	case found != nil:
		// The server ends its streams so when it shuts down.
		return a.policy == repeatable && a.streaming && found.Reason == ErrUnavailable.Reason
	case !isDropped(failure):
		return false
	case !sent:
		return true
	}
	a.maybeDelivered = true
	return a.policy == repeatable
}

// ended is ctx.Err, for a deadline that the server may have noticed first.
func ended(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	return ctx.Err()
}
