package pgstore

import (
	"context"
	"encoding/json"

	"github.com/ThreeDotsLabs/watermill/message"
)

// output is a stored format. Its fields are bytes, which JSON writes in base64, because
// a JSON string cannot hold invalid UTF-8.
type output struct {
	UUID     []byte      `json:"uuid"`
	Metadata [][2][]byte `json:"metadata"`
	Payload  []byte      `json:"payload"`
}

func encodeOutputs(messages []*message.Message) ([]byte, error) {
	if len(messages) == 0 {
		return nil, nil
	}
	outputs := make([]output, len(messages))
	for i, msg := range messages {
		if msg == nil {
			return nil, errNilOutput
		}
		outputs[i] = output{UUID: []byte(msg.UUID), Payload: msg.Payload}
		for key, value := range msg.Metadata {
			outputs[i].Metadata = append(outputs[i].Metadata, [2][]byte{[]byte(key), []byte(value)})
		}
	}
	return json.Marshal(outputs)
}

func decodeOutputs(ctx context.Context, data []byte) ([]*message.Message, error) {
	if len(data) == 0 {
		return nil, nil
	}
	var outputs []output
	if err := json.Unmarshal(data, &outputs); err != nil {
		return nil, err
	}
	messages := make([]*message.Message, len(outputs))
	for i, output := range outputs {
		messages[i] = message.NewMessageWithContext(ctx, string(output.UUID), output.Payload)
		for _, pair := range output.Metadata {
			messages[i].Metadata.Set(string(pair[0]), string(pair[1]))
		}
	}
	return messages, nil
}
