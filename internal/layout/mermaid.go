package layout

import (
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

// Mermaid draws the plan as a Mermaid flowchart. Solid arrows are the broker's routing.
// Dotted ones are the copies that Millpond makes from the given work queues.
func (s Scheme) Mermaid(plan topology.Plan, workQueues ...string) string {
	d := diagram{ids: map[string]string{}}
	d.WriteString("flowchart LR\n")
	for _, e := range plan.Exchanges {
		to := d.exchange(e.Name)
		for _, b := range e.Bindings {
			d.arrow(d.exchange(b.Source), "-->", to)
		}
		if alternate, ok := e.Arguments["alternate-exchange"].(string); ok {
			d.arrow(to, "-->|unroutable|", d.exchange(alternate))
		}
	}
	for _, q := range plan.Queues {
		node := d.queue(q.Name)
		for _, b := range q.Bindings {
			d.arrow(d.exchange(b.Source), "-->", node)
		}
		ttl, _ := q.Arguments["x-message-ttl"].(int64)
		after := "-->|after " + span.Format(time.Duration(ttl)*time.Millisecond) + "|"
		back, _ := q.Arguments["x-dead-letter-routing-key"].(string)
		for _, work := range workQueues {
			switch {
			case q.Name == s.DLQ(work).Name:
				d.arrow(d.queue(work), "-.->|given up|", node)
			case q.Name == s.Suspects(work).Name:
				d.arrow(d.queue(work), "-.->|crashed|", node)
			case back == work && ttl > 0:
				d.arrow(d.queue(work), "-.->|retry|", node)
			}
		}
		if exchange, _ := q.Arguments["x-dead-letter-exchange"].(string); exchange != "" {
			d.arrow(node, after, d.exchange(exchange))
		} else if back != "" {
			d.arrow(node, after, d.queue(back))
		}
	}
	return d.String()
}

type diagram struct {
	strings.Builder
	ids map[string]string
}

func (d *diagram) queue(name string) string    { return d.node(`["` + label(name) + `"]`) }
func (d *diagram) exchange(name string) string { return d.node(`{{"` + label(name) + `"}}`) }

func (d *diagram) node(shape string) string {
	if d.ids[shape] == "" {
		d.ids[shape] = fmt.Sprintf("n%d", len(d.ids))
		fmt.Fprintf(d, "  %s%s\n", d.ids[shape], shape)
	}
	return d.ids[shape]
}

func (d *diagram) arrow(from, arrow, to string) { fmt.Fprintf(d, "  %s %s %s\n", from, arrow, to) }

// label keeps a name from being read as Mermaid, Markdown or HTML.
func label(name string) string {
	var text strings.Builder
	for _, r := range name {
		if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(".-_ ", r) {
			text.WriteRune(r)
		} else {
			fmt.Fprintf(&text, "#%d;", r)
		}
	}
	return text.String()
}
