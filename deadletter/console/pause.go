package console

import "net/http"

func (c *Console) confirmPause(w http.ResponseWriter, r *http.Request, s selection) error {
	q := confirmation{Action: actionOf(r)}
	q.Earlier = lastLike(c.operationsOn(s.Queue), q.Action, s)
	return c.show(w, page{template: "confirm-pause", Selection: s, Content: q})
}

func (c *Console) startPause(w http.ResponseWriter, r *http.Request, s selection) error {
	a := actionOf(r)
	return c.start(w, r, request{ID: requestID(a, s, r.PostFormValue("earlier")), Action: a, Selection: s.List()})
}
